"""Every patch of another library. ``enable`` checks the targets, and ``doctor`` prints this list.

A record is ``SCOPE.patch(targets, leading parameters, reason, wrapper)``, in the shortest scope that will do. Its
wrapper is called as ``wrapper(stock, *args, **kwargs)`` while the scope is entered. One that names none is applied
by the code that needs it, as ``with patches.NAME.wrapped(closure)``. So are all of TRACE, BUILD and OFFLINE.
"""

from trt_collectives.integrations.patching import Scope

ENABLED = Scope("From enable until disable")
ENGINES = Scope("From the first module of ours until disable")
COMPILE = Scope("During a call of one of Torch-TensorRT's entry points", per_thread=True)
GRAPH_EDIT = Scope("While a graph is traced or compiled", per_thread=True)
RECOMPILE = Scope("While torch.compile recompiles a function with collectives", per_thread=True)
TRACE = Scope("During the trace of a model")
BUILD = Scope("While the engines of a graph are built")
SERVING = Scope("During compile_causal_lm and compile_diffusion", per_thread=True)
OFFLINE = Scope("Inside offline")
NATIVE = Scope("While native engines hold torch's communicator")
RECOVERY = Scope("From an aborted rendezvous until the next barrier")
SCOPES = (ENABLED, ENGINES, COMPILE, GRAPH_EDIT, RECOMPILE, TRACE, BUILD, SERVING, OFFLINE, NATIVE, RECOVERY)

_DYNAMO = "torch_tensorrt.dynamo"
_COMPILER, _REFIT, _TRACER = f"{_DYNAMO}._compiler", f"{_DYNAMO}._refit", f"{_DYNAMO}._tracer"
_BACKEND = f"{_DYNAMO}.backend.backends"
_INTERPRETER = f"{_DYNAMO}.conversion._TRTInterpreter:TRTInterpreter"
_ENGINE = f"{_DYNAMO}.runtime._TRTEngine:TRTEngine"
_MODULE = f"{_DYNAMO}.runtime._TorchTensorRTModule:TorchTensorRTModule"
_MUTABLE = "torch_tensorrt:MutableTorchTensorRTModule"
_C10D = "torch.distributed.distributed_c10d"
_SYM_NODE = "torch.fx.experimental.sym_node:SymNode"
_SIZE_OPERATIONS = "add sub mul floordiv int_floordiv mod sym_max eq ne lt le gt ge and_ or_"
_GROUP_METHODS = """
    allreduce allreduce_coalesced broadcast barrier allgather allgather_coalesced allgather_into_tensor_coalesced
    _allgather_base all_gather_single all_gather_single_coalesced reduce_scatter reduce_scatter_tensor_coalesced
    _reduce_scatter_base reduce_scatter_single reduce_scatter_single_coalesced alltoall alltoall_base all_to_all_single
    reduce gather gather_single gather_into_tensor scatter send recv recv_anysource
"""

# fmt: off
ENABLED.patch(
    "torch_tensorrt:compile", None,
    "As for dynamo.compile below. It also makes tensors of the flags and lists among the keywords.",
    "compiler.entry_points:compile_model", how="redirect")
ENABLED.patch(
    f"{_DYNAMO}:compile {_DYNAMO}:cross_compile_for_windows", None,
    "Ranks compile together here, which a lowering pass cannot tell.",
    "compiler.entry_points:compile_ahead_of_time", how="redirect")
ENABLED.patch(
    f"{_BACKEND}:aot_torch_tensorrt_aten_backend", "gm sample_inputs",
    "Under torch.compile a rank may recompile alone.",
    "compiler.entry_points:compile_as_backend", how="redirect")
ENABLED.patch(
    f"{_DYNAMO}:refit_module_weights", "",
    "Refit must lower as the first compilation did, with no peer to ask, and mark its result.",
    "compiler.refitting:refit", how="redirect")
ENABLED.patch(
    f"{_DYNAMO}:convert_exported_program_to_serialized_trt_engine", "exported_program",
    "A bare engine has no outer graph to carry out its effects.",
    "compiler.entry_points:compile_bare_engine", how="redirect")
ENABLED.patch(
    f"{_DYNAMO}:trace {_DYNAMO}:export {_MUTABLE}.get_exported_program {_MUTABLE}.load", None,
    "These export a model on its way to an engine, and torch's export drops writes to state.",
    "compiler.entry_points:export_for_engine", how="redirect")
ENABLED.patch(
    "torch_tensorrt:save", "module",
    "It writes over the old file, and its other formats would lose a module's guard or state.",
    "compiler.saving:save", how="redirect")
ENABLED.patch(
    "torch_tensorrt:load torch.export:load", None,
    "torch checks no CRC, and Torch-TensorRT hides why a file did not load. Other files are left to them.",
    "compiler.saving:load", how="redirect")
TORCHSCRIPT = ENABLED.patch(
    "torch_tensorrt.ts:compile torch_tensorrt.ts:convert_method_to_trt_engine", "module",
    "The TorchScript frontend cannot compile a collective. Patched only where it is built.", how="redirect")
ENABLED.patch(
    "torch.export._trace:_export", "mod args kwargs dynamic_shapes",
    "torch.export fails on DTensors and asynchronous collectives. Other models are left to it.",
    "compiler.exporting:around_torch_export")
ENABLED.patch(
    "torch.export:ExportedProgram.run_decompositions", "self",
    "It would drop an unused collective, and rule out one row for each rank.",
    "compiler.exporting:decompose")
ENABLED.patch(
    "torch.export:ExportedProgram.module torch.fx.graph_module:_deserialize_graph_module "
    "torch.fx:GraphModule.__copy__ torch.fx:GraphModule.__deepcopy__", None,
    "A module that is loaded or copied has lost its guard.",
    "compiler.entry_points:load_module")
ENABLED.patch(
    "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__", "self frame cache_entry frame_state",
    "A function with collectives must not fall back to eager, or fail to recompile, on one rank unnoticed.",
    "compiler.recompiles:compile_frame")
ENABLED.patch(
    f"{_DYNAMO}.runtime._TRTEngine:dist", None,
    "Loading a native engine ends with a barrier, though a rank may load or refit alone.",
    "integrations.torch_tensorrt:DistWithoutBarrier", how="replace")

ENGINES.patch(
    f"{_ENGINE}.create_output_tensors", "self",
    "The Python runtime clones an output that aliases a KV cache.",
    "compiler.modules:outputs_in_place")
ENGINES.patch(
    f"{_MODULE}.set_use_output_allocator", "self enable",
    "An allocator would move a KV cache that is written in place.",
    "compiler.modules:use_allocator")
ENGINES.patch(
    f"{_DYNAMO}.runtime._CudaGraphsTorchTensorRTModule:CudaGraphsTorchTensorRTModule.__init__", "self compiled_module",
    "It warms up on examples and runs on copies, which corrupts a module's state.",
    "compiler.modules:capture_whole_module")
ENGINES.patch(
    f"{_DYNAMO}.runtime._CudaGraphsTorchTensorRTModule:CudaGraphsTorchTensorRTModule.forward", "self",
    "It captures the first run with new shapes.",
    "compiler.modules:capture_only_a_repeat")
ENGINES.patch(
    f"{_MUTABLE}.update_refit_condition", "self",
    "It repeats the last call in PyTorch, collectives and writes included.",
    "compiler.modules:decide_on_refit")

COMPILE.patch(
    f"{_TRACER}:export", "mod args",
    "The export must take DTensors, in-place collectives and constant keywords.",
    "compiler.keywords:export")
COMPILE.patch(
    f"{_TRACER}:get_torch_inputs", "inputs device",
    "It takes no dict or list among positional inputs.",
    "compiler.front_end:example_inputs")
COMPILE.patch(
    f"{_TRACER}:get_dynamic_shapes", "input",
    "It takes no dict or list among positional inputs.",
    "compiler.front_end:dynamic_shapes_of_input")
COMPILE.patch(
    f"{_TRACER}:get_dynamic_shapes_args", "mod inputs",
    "It reads the signature of DistributedDataParallel's forward, not the model's.",
    "compiler.front_end:dynamic_shapes_of_args")
COMPILE.patch(
    f"{_BACKEND}:aot_autograd", "",
    "It moves writes to inputs out of the graph, where no engine can make them in place.",
    "compiler.front_end:trace_keeping_writes")
COMPILE.patch(
    f"{_BACKEND}:repair_input_aliasing", "gm settings",
    "It clones the inputs, so writes would go to the clones.",
    "compiler.front_end:clone_inputs")
COMPILE.patch(
    f"{_DYNAMO}.lowering.passes.fold_get_attr_item_calls:_IDENTITY_FUNCTIONS", None,
    "It drops a clone that an in-place collective then writes to.",
    "compiler.front_end:keeping_clones", how="replace")
COMPILE.patch(
    f"{_COMPILER}:deallocate_module", "module",
    "Offloading leaves the shards of DTensor parameters on the GPU.",
    "compiler.front_end:offload")
PRE_LOWER = COMPILE.patch(
    f"{_COMPILER}:pre_export_lowering {_REFIT}:pre_export_lowering", "ep settings",
    "Its passes take no DTensors, and drop the program's assertions.",
    "compiler.hooks:pre_lower")
AUTOCAST = COMPILE.patch(
    f"{_DYNAMO}.lowering.passes.nodeclassifier:NodeClassifier.run", "self",
    "Autocast casts integers too, and assumes that a node gives one tensor.")
COMPILE.patch(
    f"{_COMPILER}:lift_mutated_buffers", "gm settings",
    "It drops most writes, and the structure of the arguments and outputs.",
    "compiler.hooks:lift_buffers")
LOWER = COMPILE.patch(
    f"{_COMPILER}:post_lowering {_BACKEND}:post_lowering {_REFIT}:post_lowering", "gm settings",
    "Its passes run a collective on constants, and drop one whose result is unused. Ours go around them.",
    "compiler.hooks:lower")
BUILD_MODULE = COMPILE.patch(
    f"{_COMPILER}:compile_module {_BACKEND}:compile_module", "gm sample_arg_inputs",
    "Ranks connect before the build, and the outer graph carries out the effects after it.",
    "compiler.hooks:build")
COMPILE.patch(
    f"{_COMPILER}:interpret_module_to_result", "module inputs",
    "A bare engine has further outputs, which need names.",
    "compiler.hooks:build_bare_engine")
COMPILE.patch(
    f"{_DYNAMO}.conversion._ConverterRegistry:ConverterRegistry.__contains__", "self key",
    "The partitioners' settings can keep out an operator, but not one node.",
    "compiler.hooks:has_converter")
COMPILE.patch(
    f"{_REFIT}:check_module_output", "new_module refitted_module arg_inputs",
    "It takes the effects among a lowered module's outputs for results.",
    "compiler.refitting:verify_output")
COMPILE.patch(
    f"{_REFIT}:copy", None,
    "Its deep copy shares the engines, so refit would change the original.",
    "compiler.refitting:copy_module_for_refit", how="replace")
COMPILE.patch(
    f"{_DYNAMO}._exporter:ExportedProgram", "root graph graph_signature state_dict range_constraints module_call_graph",
    "Without retracing, it refuses writes in place and omits the ranges of data-dependent sizes.",
    "compiler.saving:program_without_retracing")
COMPILE.patch(
    "torch.export.pt2_archive._package:_package_constants",
    "model_name exported_program archive_writer pickle_protocol",
    "The default pickle protocol takes no engine above 3 GiB.",
    "compiler.saving:package_constants")

GRAPH_EDIT.patch(
    "torch.fx:Node.is_impure", "self",
    "Dead-code elimination drops control flow that holds a collective, and Torch-TensorRT's own collectives.",
    "graph.stock:is_impure")
RECOMPILE.patch(
    "torch._dynamo.convert_frame:exceeds_recompile_limit", "cache_size compile_id",
    "At the limit a function with collectives would run eagerly on one rank. Others keep their limit.",
    "compiler.recompiles:never_exceeded")

GROUP_METHODS = TRACE.patch(
    " ".join(f"torch.distributed:ProcessGroup.{name}" for name in _GROUP_METHODS.split()), None,
    "No torch function mode sees the methods of a process group.")
MEMBERSHIP_TEST = TRACE.patch(
    f"{_C10D}:_rank_not_in_group", "group",
    "Every function of torch.distributed begins with it, also those that no mode sees.")
COALESCING = TRACE.patch(
    f"{_C10D}:_coalescing_manager", "",
    "Under NCCL, batch_isend_irecv opens a group in the backend, which a trace must not.")
AUTOGRAD_REFUSAL = TRACE.patch(
    "torch.distributed.nn.functional:_not_supported_under_compile", "name",
    "torch.distributed.nn.functional refuses any trace, though it only wraps calls that we trace.")
AUTOGRAD_ALL_TO_ALL = TRACE.patch(
    "torch.distributed.nn.functional:_AlltoAll.apply", None,
    "For gloo, torch spells this all-to-all as scatters.")
TENSOR_DISPATCH = TRACE.patch(
    "torch._subclasses.fake_tensor:FakeTensor.__torch_dispatch__ "
    "torch._subclasses.functional_tensor:FunctionalTensor.__torch_dispatch__", None,
    "A trace silently misses what a helper thread does with its tensors.")
SIZE_TEST = TRACE.patch(
    "torch:SymBool.__bool__", "self",
    "torch does not tell the model's own branches on sizes from its harmless guards.")
NEW_GUARD = TRACE.patch(
    "torch.fx.experimental.symbolic_shapes:ShapeEnv._log_guard", "self prefix g forcing_spec",
    "A guard does not keep the line of the model that caused it.")
BUFFER_HOOKS = TRACE.patch(
    "torch.nn.modules.module:_global_buffer_registration_hooks", None,
    "Export knows an assigned buffer only by the last part of its name.")
SHARDABLE_TEST = TRACE.patch(
    "torch.distributed.tensor._ops.utils:is_tensor_shardable", "shape spec",
    "DTensor asks this of each layout that it considers, which rules out sizes below that of the mesh.")
SHARDING_SEARCH = TRACE.patch(
    "torch.distributed.tensor._decompositions:DecompShardingStrategy._propagate_through_decomp",
    "self op_schema placement mesh",
    "DTensor caches no sharding rule while tracing, which is half of a dynamic trace's time.")

INPUT_RANGES = BUILD.patch(
    f"{_COMPILER}:_build_user_symbol_bounds", "gm sample_arg_inputs sample_kwarg_inputs graph_signature",
    "A Dim with no min begins at 0, which costs an output allocator.")
MARK_OUTPUTS = BUILD.patch(
    f"{_INTERPRETER}.output", "self target args kwargs",
    "It cannot return an input, a repeated or an empty tensor, and gives a scalar one dimension.")
CONSTRUCT_NETWORK = BUILD.patch(
    f"{_INTERPRETER}._construct_trt_network_def", "self",
    "By default fp16 matmuls accumulate in fp16, and eager's in fp32.")
BUILDER_CONFIG = BUILD.patch(
    f"{_INTERPRETER}._populate_trt_builder_config", "self",
    "A decode kernel of TensorRT's ignores masks. Offline, the builder also needs a compute capability.")

SERVING.patch(
    "torch_tensorrt:Input.example_tensor", "self optimization_profile_field",
    "It would allocate an example of each weight and KV cache.",
    "compiler.stepping:example_without_memory")
SERVING.patch(
    f"{_DYNAMO}.conversion.truncate_double:get_torch_inputs", "inputs device",
    "Moving those examples to the GPU would allocate them.",
    "compiler.stepping:examples_on_device_only_to_run")
LOAD_ENGINE = SERVING.patch(
    f"{_MODULE}.setup_engine", "self",
    "Our own runner loads the plan. Offline, nothing can.",
    "compiler.stepping:skip")
DISOWN_OUTPUTS = SERVING.patch(
    f"{_MODULE}.set_output_tensors_as_unowned", "self enabled",
    "It needs a loaded engine.",
    "compiler.stepping:skip")
SERVING.patch(
    "torch.fx.experimental.proxy_tensor:thunkify", "tracer f",
    "A trace makes a node of each sum and product of sizes, and then deletes nearly all.",
    "integrations.torch.export:node_only_if_used")
SERVING.patch(
    "torch._subclasses.functional_tensor:FunctionalTensor.__new__ "
    "torch._subclasses.fake_tensor:FakeTensorMode._output_from_cache_entry", None,
    "They trace the arithmetic on sizes and strides with which they make each tensor.",
    "integrations.torch.export:untraced")
SERVING.patch(
    "torch.fx.proxy:CapturedTraceback", None,
    "For each node it reads the source of the whole stack, and then keeps only the frames of forward.",
    "integrations.torch.export:PythonTraceback", how="replace")
SERVING.patch(
    f"{_DYNAMO}.conversion._ConverterRegistry:ConverterRegistry.validate_invariants", "self",
    "It checks its whole table of converters at each lookup.",
    "compiler.stepping:skip")
SIZE_ARITHMETIC = SERVING.patch(
    " ".join(f"{_SYM_NODE}.{name}" for name in _SIZE_OPERATIONS.split()), "self other",
    "Each fake tensor derives its storage's size and its contiguity anew, which is a fifth of a trace's time.")
EXPERT_DISPATCH = SERVING.patch(
    "transformers.distributed.expert_parallel:AllToAllEP.__call__", None,
    "Its splits come from the data. Where all ranks hold every token, an all-reduce gives the same.")

CUDA_QUERIES = OFFLINE.patch(
    "torch.cuda:get_device_capability torch.cuda:current_device torch.cuda:mem_get_info", "",
    "Torch-TensorRT asks the driver, even to be imported.")
TORCH_DEVICE = OFFLINE.patch(
    "torch_tensorrt:Device.to", "self t",
    "Example inputs would go to the GPU.")
TRT_RUNTIME = OFFLINE.patch(
    f"{_DYNAMO}.conversion._TRTInterpreter:trt.Runtime", None,
    "A plan cannot be deserialized without a driver.")

SHUT_DOWN_GROUP = NATIVE.patch(
    "torch.distributed:ProcessGroup.shutdown", None,
    "The communicator would die before the execution contexts that use it.")
NATIVE.patch(
    f"{_ENGINE}.invalidate_context", "self",
    "The engine gets a new context, but believes that it still has its communicator.",
    "integrations.torch_tensorrt:drop_context")
NATIVE.patch(
    f"{_MODULE}.disable_profiling {_MODULE}.use_dynamically_allocated_resources", "self",
    "The engine gets a new context, but believes that it still has its communicator.",
    "integrations.torch_tensorrt:change_context_setting")

RECOVERY.patch(
    "torch.distributed:barrier", "group async_op",
    "After it, no peer can still be late for the aborted call.",
    "distributed.aborts:barrier", how="redirect")
# fmt: on
