// The single path by which every collective is checked and put on a stream.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>

#include "core/collective.h"
#include "kernels/epilogue.h"

namespace trtc {

class Communicator;
class Connections;
class Slot;
struct Lane;

class TRTC_EXPORT Launcher {
 public:
  // Throws Error if the description is not valid. Needs no connection.
  Launcher(Collective collective, size_t operand_count);

  const Collective& collective() const { return collective_; }
  size_t operand_count() const { return operands_.size(); }
  size_t extra_count() const { return extras_.size(); }
  size_t result_count() const { return collective_.result_count(operands_.size()); }

  // These three are to be filled before each launch. A start ignores the outputs, and a wait the inputs' contents.
  std::vector<Operand>& operands() { return operands_; }
  std::vector<Extra>& extras() { return extras_; }
  // Where the results go that follow those of the operands.
  std::vector<void*>& kept() { return kept_; }

  // Only looks up and launches, so it can be captured. Outside a capture, the first epilogue of a host that connected
  // no fused window also runs that kernel's self-test.
  void launch(cudaStream_t stream);

 private:
  Communicator& checked_communicator(const Connections& connections);
  Communicator& communicator_of_group(const Connections& connections) const;
  Communicator& p2p_communicator(const Connections& connections);
  Route run(Connections& connections, Communicator& communicator, const Lane& lane);
  std::optional<Route> run_fused(Connections& connections, Communicator& communicator, const Lane& lane,
                                 const BoundEpilogue& epilogue);
  Route run_in_nccl(Connections& connections, Communicator& communicator, const Lane& lane);
  template <typename Launch>
  void issue(Connections& connections, Communicator& communicator, const Lane& lane, cudaEvent_t done, Launch launch);
  size_t lay_out(const Collective& on_wire, const Slot& slot);
  bool has_result(size_t tensor) const { return tensor >= collective_.only_leaving(operands_.size()); }
  void copy_in(cudaStream_t stream) const;
  void copy_out(const Collective& on_wire, cudaStream_t stream) const;

  Collective collective_;
  // What goes over the wire when the slot is a window: a copy-engine reduce-scatter is an all-to-all.
  Collective through_window_;
  // Such as "all_reduce at model.py:12".
  std::string range_name_;
  std::vector<Operand> operands_, staged_;
  std::vector<Extra> extras_;
  std::vector<void*> kept_;
};

}  // namespace trtc
