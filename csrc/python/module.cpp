// trt_collectives._cpp. It takes addresses rather than tensors, so it does not depend on torch's ABI.
#include <dlfcn.h>
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>

#include "core/connections.h"
#include "core/launcher.h"
#include "include/trt_collectives.h"
#include "python/attention.h"
#include "python/engine_log.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace trtc {
namespace {

// Input address, output address, dtype, rows, elements in a row.
using OperandTuple = std::tuple<uintptr_t, uintptr_t, std::string, int64_t, int64_t>;
// Address, dtype, elements.
using ExtraTuple = std::tuple<uintptr_t, std::string, size_t>;

void launch(const std::vector<OperandTuple>& operands, uintptr_t stream, const std::string& kind, Ranks ranks,
            int32_t position, const std::string& reduction, int32_t root, std::vector<int64_t> send_splits,
            std::vector<int64_t> recv_splits, const std::string& phase, const std::string& strategy, int32_t slot,
            int64_t staging_bytes, const std::string& epilogue, std::string source, int64_t width,
            const std::vector<ExtraTuple>& extras, const std::vector<uintptr_t>& kept, std::vector<int32_t> sends_to,
            std::vector<int32_t> receives_from) {
  Launcher launcher(
      {parse<Kind>(kind), std::move(ranks), position, parse<Reduction>(reduction), root, std::move(send_splits),
       std::move(recv_splits), parse<Phase>(phase), parse<Strategy>(strategy), slot, staging_bytes, -1,
       Epilogue(epilogue), std::move(source), std::move(sends_to), std::move(receives_from)},
      operands.size());
  if (extras.size() != launcher.extras().size() || kept.size() != launcher.kept().size()) {
    fail("the epilogue '", epilogue, "' does not take ", extras.size(), " extras and keep ", kept.size(), " values");
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto& [input, output, dtype, rows, row_elements] = operands[i];
    launcher.operands()[i] = {reinterpret_cast<const void*>(input),
                              reinterpret_cast<void*>(output),
                              parse<DType>(dtype),
                              rows,
                              row_elements,
                              width};
  }
  for (size_t i = 0; i < extras.size(); ++i) {
    const auto& [address, dtype, elements] = extras[i];
    launcher.extras()[i] = {reinterpret_cast<const void*>(address), parse<DType>(dtype), elements};
  }
  for (size_t i = 0; i < kept.size(); ++i) launcher.kept()[i] = reinterpret_cast<void*>(kept[i]);
  launcher.launch(reinterpret_cast<cudaStream_t>(stream));
}

void connect_with_id(const Ranks& ranks, int32_t position, const std::string& id, std::chrono::milliseconds timeout) {
  ncclUniqueId unique_id;
  if (id.size() != sizeof unique_id) fail("a unique id has ", sizeof unique_id, " bytes, not ", id.size());
  std::memcpy(&unique_id, id.data(), sizeof unique_id);
  connect(ranks, position, unique_id, timeout);
}

// The plugins must come from the very library whose communicators this module fills.
std::string library_path() {
  Dl_info info;
  if (!dladdr(reinterpret_cast<void*>(&trtCollectivesLastError), &info)) fail("cannot locate libtrt_collectives.so");
  return info.dli_fname;
}

}  // namespace
}  // namespace trtc

PYBIND11_MODULE(_cpp, module) {
  using namespace trtc;
  const py::call_guard<py::gil_scoped_release> no_gil;

  py::register_exception<Error>(module, "CoreError",
                                py::module_::import("trt_collectives.errors").attr("CollectiveError"));
  module.def("library_path", library_path);
  module.def("tensorrt_version", trtCollectivesTensorRtVersion);
  module.def("nccl_version", nccl_version);
  module.def("last_error", trtCollectivesLastError);
  define_attention(module);

  module.def("unique_id", [] { return py::bytes(make_unique_id().internal, sizeof(ncclUniqueId)); });
  module.def("connect", connect_with_id, "ranks"_a, "position"_a, "unique_id"_a, "timeout"_a, no_gil);
  module.def("assign", assign, "compiled"_a, "actual"_a);
  module.def("set_timeout", set_timeout, "timeout"_a);
  module.def("start_watchdog", start_watchdog, "timeout"_a);
  module.def("disconnect", disconnect, no_gil);
  module.def("abandon", abandon, no_gil);

  module.def("new_reservation", new_reservation);
  module.def(
      "allocate_slot",
      [](ReservationId reservation, int32_t slot, size_t bytes, const std::optional<Ranks>& window_of) {
        allocate_slot(reservation, slot, bytes, window_of ? &*window_of : nullptr);
      },
      "reservation"_a, "slot"_a, "size"_a, "window_of"_a, no_gil);
  module.def("register_window", register_window, "reservation"_a, "slot"_a, no_gil);
  module.def("open_mailboxes", open_mailboxes, "reservation"_a, "slot"_a, no_gil);
  py::class_<Timing>(module, "Timing")
      .def_readonly("bytes", &Timing::bytes)
      .def_readonly("one_shot", &Timing::one_shot)
      .def_readonly("two_shot", &Timing::two_shot)
      .def_readonly("nccl", &Timing::nccl);
  py::class_<Verdict>(module, "Verdict")
      .def_readonly("failure", &Verdict::failure)
      .def_readonly("timings", &Verdict::timings)
      .def_readonly("seconds", &Verdict::seconds)
      .def_readonly("blocks", &Verdict::blocks)
      .def_property_readonly(
          "rule", [](const Verdict& self) { return std::pair(self.rule.one_shot_bytes, self.rule.two_shot_bytes); });
  module.def(
      "choose_rule",
      [](ReservationId reservation, const std::string& rule) { choose_rule(reservation, RuleChoice::parse(rule)); },
      "reservation"_a, "rule"_a);
  module.def("test_mailboxes", test_mailboxes, "reservation"_a, "slot"_a, "size"_a, "ranks_on_gpu"_a, no_gil);
  module.def("require_right_epilogue", require_right_epilogue, no_gil);
  module.def("fault_of_sum_kernel", fault_of_sum_kernel, no_gil);
  module.def("set_p2p_communicator", set_p2p_communicator, "reservation"_a, "actual"_a, "compiled"_a, "positions"_a);
  module.def("has_p2p_communicator", has_p2p_communicator);
  module.def("messages_with", messages_with, "reservation"_a, "rank"_a);
  module.def("can_release", can_release, "reservation"_a);
  module.def("release_slots", release_slots, "reservation"_a, "slots"_a, no_gil);
  module.def("launches_in", launches_in, "actual"_a);
  module.def("launches_on", [](const std::string& route) { return launches_on(parse<Route>(route)); }, "route"_a);

  module.def("begin_call", begin_call, "reservation"_a);
  module.def(
      "watch_call", [](uintptr_t stream, bool unseen) { watch_call(reinterpret_cast<cudaStream_t>(stream), unseen); },
      "stream"_a, "has_unseen_collectives"_a);
  module.def("end_call", end_call);
  module.def("end_process_on_unchecked_failure", end_process_on_unchecked_failure, "enabled"_a);
  module.def("listen_to_engine_log", listen_to_engine_log);
  module.def("stop_listening_to_engine_log", stop_listening_to_engine_log);
  module.def("launch", launch, "operands"_a, "stream"_a, py::kw_only(), "kind"_a, "ranks"_a, "position"_a,
             "reduction"_a, "root"_a, "send_splits"_a, "recv_splits"_a, "phase"_a, "strategy"_a, "slot"_a,
             "staging_bytes"_a, "epilogue"_a = "none", "source"_a = "", "width"_a = 1, "extras"_a = py::tuple(),
             "kept"_a = py::tuple(), "sends_to"_a = py::tuple(), "receives_from"_a = py::tuple(), no_gil);
}
