#include <nccl_device.h>
#include <nccl_device/core.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "core/error.h"
#include "fake/clock.h"
#include "fake/mesh.h"
#include "fake/reduce.h"

using namespace fake_gpu;
using trtc::concat;

struct ncclWindow_vidmem {
  struct Window* host;
};

struct Window {
  Window(const char* start, size_t bytes, int number) : start(start), bytes(bytes), number(number) {}
  ~Window() {
    for (const auto& [rank, mapping] : mappings) release(mapping);
    release(on_device);
  }

  const char* start;
  size_t bytes;
  int number;
  // The memory of each rank that this one can address. As in NCCL, its own is mapped a second time.
  std::map<int, void*> mappings;
  const ncclWindow_t on_device = new (allocate(sizeof(ncclWindow_vidmem))) ncclWindow_vidmem{this};
};

namespace {

// Shared with queued work, which can outlast an abort.
struct Peers {
  Peers(const std::string& name, int size, int rank) : size(size), rank(rank), mesh(name, size, rank) {}
  const int size, rank;
  Mesh mesh;
  std::atomic<bool> aborted{false};
  std::atomic<ncclResult_t> error{ncclSuccess};
};

enum class Verb { AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce, Send, Recv };

struct Call {
  Verb verb;
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op = ncclSum;
  // The root, or the other end of a send or receive.
  int peer = 0;
  // What every rank must agree on.
  std::string signature = "";

  size_t bytes() const { return count * width_of(type); }
  bool is_collective() const { return verb != Verb::Send && verb != Verb::Recv; }
  bool scatters() const { return verb == Verb::ReduceScatter || verb == Verb::AllToAll; }
  bool gathers() const { return verb == Verb::AllGather || verb == Verb::AllToAll; }
};

struct Batch {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Call> calls;
};

thread_local int group_depth = 0;
thread_local bool group_failed = false;
thread_local Batch open_batch;

// Work that the host has issued and that has not finished, in host order.
std::mutex order_mutex;
auto& order_changed = *new std::condition_variable;
auto& unfinished = *new std::map<uint64_t, const Peers*>;
uint64_t tickets = 0;

}  // namespace

struct ncclComm {
  Live live;
  std::shared_ptr<Peers> peers;
  bool uses_copy_engines = false;
  std::map<ncclWindow_t, std::unique_ptr<Window>> windows;
  int windows_made = 0;
  // Each graph that captured this communicator holds a copy.
  std::shared_ptr<void> graph_token = std::make_shared<int>();

  // A call that has returned, and has not yet taken effect.
  std::mutex mutex;
  std::thread::id caller;
  long polls_left = 0;
  std::function<void()> deferred;
};

namespace {

void take_turn(uint64_t ticket, const Peers& peers) {
  std::unique_lock lock(order_mutex);
  for (const auto& [earlier, owner] : unfinished) {
    if (earlier < ticket && owner != &peers && !owner->aborted) {
      violation("collectives of two communicators are not ordered by their streams, which can deadlock");
    }
  }
  order_changed.wait(lock, [&] { return unfinished.begin()->first == ticket; });
}

void mismatch(const Peers& peers, const std::string& own, int peer, const std::string& other) {
  violation(concat("mismatched calls: rank ", peers.rank, " issued ", own, " and rank ", peer, " issued ", other));
}

// As with NCCL, the error shows only when asked for, and the work does not end by itself.
void hang_on_lost_peer(Peers& peers) {
  peers.error = ncclRemoteError;
  while (!peers.aborted) std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

void take_link_time(std::chrono::steady_clock::time_point began, size_t received) {
  if (const long speed = setting("link_bytes_per_second")) {
    std::this_thread::sleep_until(began + std::chrono::duration<double>(static_cast<double>(received) / speed));
  }
}

// A send pairs with the peer's oldest open receive, in whichever of its groups that is, and neither ends alone. In
// each round both say how many they have open, and offer the data of their sends.
size_t pair_up_with(Peers& peers, int peer, std::deque<Call> sends, std::deque<Call> receives) {
  size_t received = 0;
  while (!sends.empty() || !receives.empty()) {
    const std::string own = concat(sends.size(), " sends and ", receives.size(), " receives");
    Mesh::Messages outgoing{{peer, own + '\0'}}, incoming;
    for (const Call& call : sends) {
      outgoing[peer].append(call.signature + '\0').append(static_cast<const char*>(call.input), call.bytes());
    }
    if (!peers.mesh.exchange(outgoing, incoming, peers.aborted)) {
      hang_on_lost_peer(peers);
      break;
    }
    const char* next = incoming[peer].c_str();
    size_t peers_sends = 0, peers_receives = 0;
    std::sscanf(next, "%zu sends and %zu receives", &peers_sends, &peers_receives);
    const size_t leaving = std::min(sends.size(), peers_receives), arriving = std::min(receives.size(), peers_sends);
    if (leaving + arriving == 0) mismatch(peers, own, peer, next);
    next += std::strlen(next) + 1;
    for (size_t i = 0; i < arriving; ++i, receives.pop_front()) {
      const Call& call = receives.front();
      if (next != call.signature) mismatch(peers, call.signature, peer, next);
      std::memcpy(call.output, next + call.signature.size() + 1, call.bytes());
      next += call.signature.size() + 1 + call.bytes();
      received += peer == peers.rank ? 0 : call.bytes();
    }
    sends.erase(sends.begin(), sends.begin() + leaving);
  }
  return received;
}

// The calls of a group make progress with all their peers at once.
void execute_sends_and_receives(Peers& peers, const std::vector<Call>& calls) {
  const auto began = std::chrono::steady_clock::now();
  std::map<int, std::pair<std::deque<Call>, std::deque<Call>>> by_peer;
  for (const Call& call : calls) {
    auto& [sends, receives] = by_peer[call.peer];
    (call.verb == Verb::Send ? sends : receives).push_back(call);
    if (call.verb == Verb::Send && call.peer != peers.rank) counter("bytes_sent").value += call.bytes();
  }
  std::atomic<size_t> received{0};
  std::vector<std::thread> threads;
  for (const auto& entry : by_peer) {
    threads.emplace_back(
        [&] { received += pair_up_with(peers, entry.first, entry.second.first, entry.second.second); });
  }
  for (std::thread& thread : threads) thread.join();
  take_link_time(began, received);
}

// Each message is the signatures of the calls that concern its peer, a NUL, and then their data.
void execute_collectives(Peers& peers, const std::vector<Call>& calls) {
  const auto began = std::chrono::steady_clock::now();
  Mesh::Messages outgoing, incoming, payload;
  std::string header;
  for (const Call& call : calls) {
    header += call.signature;
    for (int peer = 0; peer < peers.size; ++peer) {
      if (call.verb == Verb::Broadcast && call.peer != peers.rank) continue;
      if (call.verb == Verb::Reduce && call.peer != peer) continue;
      payload[peer].append(static_cast<const char*>(call.input) + (call.scatters() ? peer * call.bytes() : 0),
                           call.bytes());
    }
  }
  for (int peer = 0; peer < peers.size; ++peer) outgoing[peer] = header + '\0' + payload[peer];
  if (!peers.mesh.exchange(outgoing, incoming, peers.aborted)) return hang_on_lost_peer(peers);

  std::vector<const char*> next(peers.size);
  size_t received = 0;
  for (const auto& [peer, message] : incoming) {
    if (message.c_str() != header) mismatch(peers, header, peer, message.c_str());
    next[peer] = message.data() + header.size() + 1;
    if (peer != peers.rank) received += message.size();
  }
  take_link_time(began, received);
  for (const Call& call : calls) {
    if (call.verb == Verb::Reduce && call.peer != peers.rank) continue;
    char* output = static_cast<char*>(call.output);
    const bool reduces = call.verb == Verb::AllReduce || call.verb == Verb::ReduceScatter || call.verb == Verb::Reduce;
    if (reduces) reduce(call.type, call.op, next, output, call.count);
    for (int peer = 0; peer < peers.size; ++peer) {
      if (!reduces && !call.gathers() && peer != call.peer) continue;
      if (!reduces) std::memcpy(output + (call.gathers() ? peer * call.bytes() : 0), next[peer], call.bytes());
      next[peer] += call.bytes();
    }
  }
}

ncclResult_t put_on_stream(const Batch& batch) {
  const auto prepare = [peers = batch.comm->peers, calls = batch.calls]() -> Task {
    std::lock_guard lock(order_mutex);
    const uint64_t ticket = ++tickets;
    unfinished[ticket] = peers.get();
    return [=] {
      take_turn(ticket, *peers);
      (calls.front().is_collective() ? execute_collectives : execute_sends_and_receives)(*peers, calls);
      std::lock_guard lock(order_mutex);
      unfinished.erase(ticket);
      order_changed.notify_all();
    };
  };
  return submit(batch.stream, prepare, batch.comm->graph_token) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t flush() {
  const Batch batch = std::exchange(open_batch, {});
  if (std::exchange(group_failed, false)) return ncclInternalError;
  if (batch.calls.empty()) return ncclSuccess;
  std::lock_guard lock(batch.comm->mutex);
  if (batch.comm->polls_left > 0) violation("a call was made while another was in progress");
  batch.comm->polls_left = setting("in_progress_polls");
  if (batch.comm->polls_left == 0) return put_on_stream(batch);
  batch.comm->caller = std::this_thread::get_id();
  batch.comm->deferred = [batch] { put_on_stream(batch); };
  return ncclInProgress;
}

std::string place_in_window(ncclComm_t comm, const void* buffer) {
  const auto address = reinterpret_cast<uintptr_t>(buffer);
  for (const auto& [handle, window] : comm->windows) {
    const uintptr_t offset = address - reinterpret_cast<uintptr_t>(window->start);
    if (offset < window->bytes) return concat(" window ", window->number, "+", offset);
  }
  return "";
}

ncclResult_t add(Counter& function, Call call, ncclComm_t comm, cudaStream_t stream) {
  if (const Entry entry = enter(function); entry != Entry::Proceed) {
    group_failed = entry == Entry::Fail && group_depth > 0;
    return entry == Entry::Skip ? ncclSuccess : ncclInternalError;
  }
  const int size = comm->peers->size;
  if (call.peer < 0 || call.peer >= size || call.op >= ncclNumOps) violation("an argument is out of range");
  if (open_batch.comm && (open_batch.comm != comm || open_batch.stream != stream)) violation("a mixed group");
  if (call.verb != Verb::Recv) check_range(call.input, call.bytes() * (call.scatters() ? size : 1));
  if (!open_batch.calls.empty() && open_batch.calls.front().is_collective() != call.is_collective()) {
    violation("a mixed group");
  }
  const bool has_output = call.verb != Verb::Send && (call.verb != Verb::Reduce || call.peer == comm->peers->rank);
  if (has_output) check_range(call.output, call.bytes() * (call.gathers() ? size : 1));

  call.signature = concat("(count ", call.count, " type ", call.type);
  if (call.is_collective()) {
    const std::string windows = place_in_window(comm, call.input) + place_in_window(comm, call.output);
    call.signature += concat(" verb ", static_cast<int>(call.verb), " op ", call.op, " root ", call.peer, windows);
    // Across hosts the data goes over the network, wherever it lies.
    const bool uses_windows = !windows.empty() && ncclTeamLsa(comm).nRanks == size;
    if (uses_windows) ++counter("window_collectives").value;
    if (uses_windows && call.gathers() && comm->uses_copy_engines) {
      int version = 0;
      ncclGetVersion(&version);
      if (size == 2 && version < 23102) violation("this NCCL can hang in a copy-engine collective of two ranks");
      ++counter("copy_engine_collectives").value;
    }
  }
  call.signature += ")";
  open_batch.comm = comm;
  open_batch.stream = stream;
  if (call.count > 0 && clock_nccl_call(stream, call.bytes(), size)) open_batch.calls.push_back(std::move(call));
  return group_depth > 0 ? ncclSuccess : flush();
}

ncclResult_t close(ncclComm_t comm) {
  while (comm->graph_token.use_count() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  delete comm;
  return ncclSuccess;
}

}  // namespace

#define ADD_CALL(...)                       \
  static Counter& self = counter(__func__); \
  return add(self, Call{__VA_ARGS__}, comm, stream)

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  ADD_CALL(Verb::AllReduce, in, out, count, type, op);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  ADD_CALL(Verb::ReduceScatter, in, out, count, type, op);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  ADD_CALL(Verb::AllGather, in, out, count, type);
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  ADD_CALL(Verb::AllToAll, in, out, count, type);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  ADD_CALL(Verb::Broadcast, in, out, count, type, ncclSum, root);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  ADD_CALL(Verb::Reduce, in, out, count, type, op, root);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  ADD_CALL(Verb::Send, in, nullptr, count, type, ncclSum, peer);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  ADD_CALL(Verb::Recv, nullptr, out, count, type, ncclSum, peer);
}

ncclResult_t ncclGroupStart() {
  NCCL_ENTER();
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  static Counter& self = counter(__func__);
  const Entry entry = enter(self);
  if (entry == Entry::Skip) return ncclSuccess;
  group_failed |= entry == Entry::Fail;
  if (group_depth == 0) violation("ncclGroupEnd without ncclGroupStart");
  return --group_depth > 0 ? ncclSuccess : flush();
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error" : "injected error";
}

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetVersion(int* version) {
  *version = setting("nccl_version") ? static_cast<int>(setting("nccl_version")) : NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  NCCL_ENTER();
  *id = {};
  concat("nccl-double-", getpid(), "-", std::random_device()()).copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  NCCL_ENTER();
  const ncclConfig_t initialized = NCCL_CONFIG_INITIALIZER;
  if (config->magic != initialized.magic || rank < 0 || rank >= size) violation("a bad configuration or rank");
  *comm = new ncclComm;
  (*comm)->peers = std::make_shared<Peers>(id.internal, size, rank);
  (*comm)->uses_copy_engines = config->CTAPolicy == NCCL_CTA_POLICY_ZERO;
  (*comm)->caller = std::this_thread::get_id();
  (*comm)->polls_left = setting("in_progress_polls");
  return (*comm)->polls_left ? ncclInProgress : ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  std::lock_guard lock(comm->mutex);
  // Only the caller's own polls count, so that the watchdog's cannot hide a caller that does not poll.
  if (comm->polls_left > 0 && comm->caller == std::this_thread::get_id() && --comm->polls_left == 0) {
    if (comm->deferred) std::exchange(comm->deferred, nullptr)();
  }
  *state = comm->polls_left > 0 ? ncclInProgress : comm->peers->error.load();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->peers->aborted = true;
  return close(comm);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm->windows.empty()) violation("a communicator was destroyed with its windows registered");
  return close(comm);
}

ncclResult_t ncclMemAlloc(void** memory, size_t bytes) {
  NCCL_ENTER();
  *memory = allocate_shareable(bytes);
  return ncclSuccess;
}

ncclResult_t ncclMemFree(void* memory) {
  return cudaFree(memory) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclTeam_t ncclTeamLsa(ncclComm_t comm) {
  const int size = setting("ranks_per_host") ? static_cast<int>(setting("ranks_per_host")) : comm->peers->size;
  return {size, comm->peers->rank % size, 1};
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* memory, size_t bytes, ncclWindow_t* window, int flags) {
  NCCL_ENTER();
  if (reinterpret_cast<uintptr_t>(memory) % NCCL_WIN_REQUIRED_ALIGNMENT) violation("a window is not aligned");
  check_range(memory, bytes);
  cudaDeviceSynchronize();
  Mesh::Messages handles, descriptions;
  const auto all_gather = [&](const std::string& own, Mesh::Messages& incoming) {
    Mesh::Messages outgoing;
    for (int peer = 0; peer < comm->peers->size; ++peer) outgoing[peer] = own;
    return comm->peers->mesh.exchange(outgoing, incoming, comm->peers->aborted);
  };
  if (!all_gather(export_memory(memory), handles)) return ncclRemoteError;
  auto made = std::make_unique<Window>(static_cast<char*>(memory), bytes, comm->windows_made++);
  for (const auto& [peer, handle] : handles) {
    const int host_size = ncclTeamLsa(comm).nRanks;
    if (peer / host_size == comm->peers->rank / host_size) made->mappings[peer] = import_memory(handle, bytes);
  }
  // Also keeps each rank's memory alive until its peers have mapped it.
  const std::string description = concat("window of ", bytes, " flags ", flags);
  if (!all_gather(description, descriptions)) return ncclRemoteError;
  for (const auto& [peer, other] : descriptions) {
    if (other != description) violation("mismatched window registrations");
  }

  int version = 0;
  ncclGetVersion(&version);
  *window = nullptr;
  if (setting("no_windows") && version >= NCCL_VERSION(2, 29, 0)) return ncclSuccess;
  const auto handle = setting("no_windows") ? reinterpret_cast<ncclWindow_t>(made.get()) : made->on_device;
  if (setting("no_windows")) made->bytes = 0;
  comm->windows[handle] = std::move(made);

  // A non-blocking communicator returns success, and writes the handle when its pending work ends.
  std::lock_guard lock(comm->mutex);
  comm->polls_left = setting("in_progress_polls");
  comm->caller = std::this_thread::get_id();
  if (comm->polls_left == 0) *window = handle;
  if (comm->polls_left > 0) comm->deferred = [=] { *window = handle; };
  return ncclSuccess;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  if (!comm->windows.erase(window)) violation("an unknown window");
  return ncclSuccess;
}

void* ncclGetPeerPointer(ncclWindow_t window, size_t offset, int peer) {
  if (!is_on_device(window)) violation("a kernel read a window that is not in device memory");
  const auto mapping = window->host->mappings.find(peer);
  if (mapping == window->host->mappings.end()) violation("a kernel asked for the window of a rank on another host");
  return static_cast<char*>(mapping->second) + offset;
}
