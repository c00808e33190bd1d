// A connection from each rank of a communicator to each other, over sockets that never leave the host.
#pragma once

#include <atomic>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace fake_gpu {

class Mesh {
 public:
  using Messages = std::map<int, std::string>;

  // Returns when every rank has arrived.
  Mesh(const std::string& name, int size, int rank);
  ~Mesh();

  // Sends each message to its peer, and receives one from each of the same peers. False if a peer is gone or `stop` is
  // set.
  bool exchange(const Messages& outgoing, Messages& incoming, const std::atomic<bool>& stop);

 private:
  int rank_;
  std::vector<int> sockets_;
};

}  // namespace fake_gpu
