#include "fake/mesh.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "fake/device.h"

namespace fake_gpu {
namespace {

// In the abstract namespace, so that no file is left behind.
sockaddr_un address_of(const std::string& name, int rank) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  (name + "-" + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

int open_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

// A message on its way in each direction, each with its length in front.
struct Transfer {
  int peer;
  std::string outgoing, incoming = std::string(sizeof(size_t), '\0');
  size_t sent = 0, received = 0;
  bool has_length = false;

  short wants() const { return (sent < outgoing.size() ? POLLOUT : 0) | (received < incoming.size() ? POLLIN : 0); }

  bool advance(int socket) {
    const auto moved = [](ssize_t count, size_t& total) {
      total += std::max<ssize_t>(count, 0);
      return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
    };
    if (wants() & POLLOUT) {
      if (!moved(send(socket, &outgoing[sent], outgoing.size() - sent, MSG_DONTWAIT | MSG_NOSIGNAL), sent))
        return false;
    }
    if (wants() & POLLIN) {
      if (!moved(recv(socket, &incoming[received], incoming.size() - received, MSG_DONTWAIT), received)) return false;
    }
    if (!has_length && received == sizeof(size_t)) {
      size_t length;
      std::memcpy(&length, incoming.data(), sizeof length);
      incoming.assign(length, '\0');
      received = 0;
      has_length = true;
    }
    return true;
  }
};

}  // namespace

Mesh::Mesh(const std::string& name, int size, int rank) : rank_(rank), sockets_(size, -1) {
  const int listener = open_socket();
  const sockaddr_un own = address_of(name, rank);
  if (bind(listener, reinterpret_cast<const sockaddr*>(&own), sizeof own) || listen(listener, size)) {
    violation("two processes claim rank " + std::to_string(rank) + " of one communicator");
  }
  for (int peer = 0; peer < rank; ++peer) {
    const sockaddr_un address = address_of(name, peer);
    sockets_[peer] = open_socket();
    while (connect(sockets_[peer], reinterpret_cast<const sockaddr*>(&address), sizeof address)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    if (write(sockets_[peer], &rank, sizeof rank) != sizeof rank) violation("a peer left while connecting");
  }
  for (int count = rank + 1; count < size; ++count) {
    int peer = -1, accepted;
    while ((accepted = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)) < 0 && errno == EINTR) continue;
    if (read(accepted, &peer, sizeof peer) != sizeof peer || peer >= size) violation("ranks disagree on a size");
    sockets_[peer] = accepted;
  }
  close(listener);
}

Mesh::~Mesh() {
  for (int socket : sockets_) {
    if (socket >= 0) close(socket);
  }
}

bool Mesh::exchange(const Messages& outgoing, Messages& incoming, const std::atomic<bool>& stop) {
  std::vector<Transfer> transfers;
  for (const auto& [peer, message] : outgoing) {
    const size_t length = message.size();
    if (peer == rank_) {
      incoming[peer] = message;
    } else {
      transfers.push_back({peer, std::string(reinterpret_cast<const char*>(&length), sizeof length) + message});
    }
  }
  while (!stop) {
    std::vector<pollfd> unfinished;
    for (Transfer& transfer : transfers) {
      if (!transfer.advance(sockets_[transfer.peer])) return false;
      if (transfer.wants()) unfinished.push_back({sockets_[transfer.peer], transfer.wants(), 0});
    }
    if (unfinished.empty()) {
      for (Transfer& transfer : transfers) incoming[transfer.peer] = std::move(transfer.incoming);
      return true;
    }
    poll(unfinished.data(), unfinished.size(), 20);
  }
  return false;
}

}  // namespace fake_gpu
