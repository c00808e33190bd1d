// The single path by which every collective is checked and put on a stream.
#pragma once

#include <cuda_runtime_api.h>

#include "core/collective.h"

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
  // To be filled before each launch. A start ignores the outputs, and a wait the inputs' contents.
  std::vector<Operand>& operands() { return operands_; }
  size_t operand_count() const { return operands_.size(); }

  // Only looks up and launches: it neither allocates nor synchronizes, so it can be captured.
  void launch(cudaStream_t stream);

 private:
  Communicator& checked_communicator(const Connections& connections) const;
  void run(Connections& connections, Communicator& communicator, const Lane& lane);
  void issue(Connections& connections, Communicator& communicator, const Collective& collective,
             const std::vector<Operand>& operands, const Lane& lane, cudaEvent_t done);
  size_t lay_out(const Collective& on_wire, const Slot& slot);
  void copy_in(cudaStream_t stream) const;
  void copy_out(const Collective& on_wire, cudaStream_t stream) const;

  Collective collective_;
  // What goes over the wire when the slot is a window: a copy-engine reduce-scatter is an all-to-all.
  Collective through_window_;
  std::vector<Operand> operands_, staged_;
};

}  // namespace trtc
