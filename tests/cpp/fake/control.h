// A fake of the CUDA and NCCL calls that the core uses, in host memory. It is not a GPU.
//
// Streams are threads, so a missing wait gives a wrong value. Data moves between processes over local
// sockets. What real NCCL would answer with a hang or with garbage ends the process with a message.
#pragma once

extern "C" {
#pragma GCC visibility push(default)

// Settings:
//   side_delay_us, main_delay_us   a pause before each task on streams with and without a priority
//   link_bytes_per_second          collectives take as long as a link of this speed would; 0 for no limit
//   in_progress_polls              NCCL calls return ncclInProgress until polled this often
//   no_windows                     registration gives a null window, or, as NCCL 2.28 does, a handle on the host
//   ranks_per_host                 kernels can address the windows of only so many ranks; 0 for all
//   multiprocessors                how many blocks of a kernel run at once; 0 for 3
//   absent_multiprocessors         the device reports so many more than that
//   green_multiprocessors          every stream says that it is in a green context of this size; 0 for none
//   gpu                            processes with the same number report the same UUID; 0 for a GPU of its own
//   kernel_jitter                  a kernel's threads pause at random, also in the middle of a 16-byte store
//   late_reader_us                 a kernel that is launched now reads no packet until this long after it starts
//   nccl_version                   what ncclGetVersion answers
//   inert                          every call is only counted, to time the caller alone
// Of the clock that events read, where 0 stands for the default:
//   kernel_ns, nccl_ns             for each launch and each NCCL call; 4,000 and 20,000
//   trip_ns                        for each shot of the fused all-reduce; 2,000
//   kernel_bytes_per_ns            how fast that sends; 200
//   nccl_bytes_per_ns              how fast NCCL does; 300
//   nccl_connect_ns                added to the next NCCL call alone
//   runs_timed_work                what is timed is also run
//   timer_slowdown                 while an event with timing exists, the kernels' own timer runs this many times
//   slower
//                                  than the host's, so that a busy host trips no short deadline; 100
void fake_set(const char* name, long value);

// A setting, the number of calls of a function, or one of:
//   calls, live_objects, window_collectives, copy_engine_collectives
long fake_get(const char* name);

// The function fails once, after succeeding `skip` times. A negative `skip` cancels that.
// In place of a function: wrong_all_reduce, wrong_epilogue and wrong_sum have a launch of that kernel leave out its
// last step, and with mute_all_reduce nothing that it sends arrives. fake_get counts those kernels' launches by these
// names.
void fake_fail(const char* function, long skip);

#pragma GCC visibility pop
}
