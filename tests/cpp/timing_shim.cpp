// What tests/gpu/check calls through ctypes. Each function returns null, or the message of its failure.
#include <numeric>

#include "core/launcher.h"
#include "core/windows.h"
#include "kernels/attention/call.h"
#include "shared_device.h"

using namespace trtc;

// All in bf16. tests/gpu/check/shim.py has the same layout.
struct Tensors {
  const void *input, *residual, *weight;
  void *output, *kept;
  int64_t tokens, width;
};

struct Input {
  const void* data;
  const char* dtype;
  size_t elements;
};

namespace {

constexpr const char* kLlama = "residual, keep, rms_norm 1e-05 round weight";
constexpr std::chrono::seconds kTimeout{60};
// One slot is as the product has it. The other has room for either algorithm at every size.
constexpr int32_t kProductSlot = 0, kRoomySlot = 1;

Collective sum;
ReservationId reservation = kNoReservation;
std::unique_ptr<harness::SharedDevice> shared_device;

template <typename Body>
const char* failure_of(Body body) noexcept {
  static std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

Operand operand_of(const Tensors& tensors) {
  return {tensors.input, tensors.output, DType::BFloat16, tensors.tokens, tensors.width, tensors.width};
}

std::vector<Extra> extras_of(const Tensors& tensors) {
  return {{tensors.residual, DType::BFloat16, operand_of(tensors).elements()},
          {tensors.weight, DType::BFloat16, static_cast<size_t>(tensors.width)}};
}

BoundEpilogue bound(const Tensors& tensors) {
  return trtc::bind(Epilogue(kLlama), operand_of(tensors), extras_of(tensors).data(), &tensors.kept);
}

Mailboxes mailboxes_of(int rank, cudaStream_t stream) {
  if (shared_device) return shared_device->mailboxes(rank);
  Connections* connections = Connections::current();
  const PeerMemory* memory = connections ? connections->slot(reservation, kRoomySlot).peer_memory() : nullptr;
  if (!memory) fail("there are no mailboxes");
  return memory->mailboxes_for(stream);
}

}  // namespace

extern "C" {

const char* shim_synchronize() {
  return failure_of([] { check(cudaDeviceSynchronize(), "cudaDeviceSynchronize"); });
}

const char* shim_epilogue(const Tensors* tensors, cudaStream_t stream) {
  return failure_of([&] { apply_epilogue(bound(*tensors), stream); });
}

// Both are for a row in every slot.
const char* shim_attention_workspace_bytes(const AttentionFields* fields, size_t* bytes) {
  return failure_of([&] { *bytes = attention_workspace_bytes(*fields, DType::BFloat16, fields->slots); });
}

const char* shim_attention(const AttentionFields* fields, const char* norm, const Input* inputs, int count,
                           void* output, void* workspace, cudaStream_t stream) {
  return failure_of([&] {
    const AttentionLayer layer{*fields, Epilogue(norm)};
    layer.validate();
    std::vector<Extra> extras;
    for (int i = 0; i < count; ++i)
      extras.push_back({inputs[i].data, parse<DType>(inputs[i].dtype), inputs[i].elements});
    decode_attention(trtc::bind(layer, layer.slots, extras.data(), count, output, workspace), stream);
  });
}

const char* shim_share_device(int ranks, size_t mailbox_bytes, cudaStream_t* streams) {
  return failure_of([&] {
    shared_device = std::make_unique<harness::SharedDevice>(ranks, mailbox_bytes);
    for (int rank = 0; rank < ranks; ++rank) streams[rank] = shared_device->stream(rank);
  });
}

const char* shim_unique_id(ncclUniqueId* id) {
  return failure_of([&] { *id = make_unique_id(); });
}

const char* shim_connect(int rank, int ranks, const ncclUniqueId* id) {
  return failure_of([&] {
    sum.ranks.resize(ranks);
    std::iota(sum.ranks.begin(), sum.ranks.end(), 0);
    sum.position = rank;
    sum.reduction = Reduction::Sum;
    connect(sum.ranks, rank, *id, kTimeout);
    reservation = new_reservation();
  });
}

const char* shim_reserve_mailboxes(size_t product_bytes, size_t roomy_bytes, bool* has_roomy) {
  return failure_of([&] {
    // The kernel is to be timed also where it loses.
    choose_rule(reservation, RuleChoice::parse("fixed"));
    reserve_window(reservation, kProductSlot, product_bytes, sum.ranks, Strategy::Fused);
    *has_roomy = reserve_window(reservation, kRoomySlot, roomy_bytes, sum.ranks, Strategy::Fused);
    // That is a failure, and not a machine without peer memory.
    if (const std::string& failure = Connections::current()->self_tests.groups[sum.ranks].failure; !failure.empty()) {
      fail(failure);
    }
    sum.strategy = Strategy::Fused;
    sum.slot = kProductSlot;
    sum.staging_bytes = static_cast<int64_t>(product_bytes);
  });
}

// As a plugin does it: fused once there are mailboxes, and one out-of-place ncclAllReduce before that.
const char* shim_all_reduce(const Tensors* tensors, bool has_epilogue, cudaStream_t stream) {
  return failure_of([&] {
    Collective collective = sum;
    if (has_epilogue) collective.epilogue = Epilogue(kLlama);
    Launcher launcher(collective, 1);
    launcher.operands()[0] = operand_of(*tensors);
    if (has_epilogue) {
      launcher.extras() = extras_of(*tensors);
      launcher.kept()[0] = tensors->kept;
    }
    if (Connections* connections = Connections::current()) connections->timeline.times_replays = false;
    begin_call(reservation);
    try {
      launcher.launch(stream);
    } catch (const Error& error) {
      report_failure(error.what());
    }
    if (const auto failure = end_call()) fail(*failure);
  });
}

const char* shim_count_launches(uint64_t* on_nccl, uint64_t* one_shots, uint64_t* two_shots) {
  return failure_of([&] {
    *on_nccl = launches_on(Route::Nccl) + launches_on(Route::Window);
    *one_shots = launches_on(Route::OneShot);
    *two_shots = launches_on(Route::TwoShot);
  });
}

// The kernel without the size rule.
const char* shim_kernel(const Tensors* tensors, int rank, bool is_two_shot, bool clears_by_store, cudaStream_t stream) {
  return failure_of([&] {
    FusedAllReduce call{bound(*tensors), mailboxes_of(rank, stream)};
    call.algorithm = is_two_shot ? Algorithm::TwoShot : Algorithm::OneShot;
    call.clearing = clears_by_store ? Clearing::Store : Clearing::Exchange;
    fused_all_reduce(call, stream);
  });
}

const char* shim_disconnect() { return failure_of(disconnect); }
}
