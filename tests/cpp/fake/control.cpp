#include "fake/control.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "fake/device.h"

namespace fake_gpu {

Counter& counter(const std::string& name) {
  // Never destroyed, because streams run until the process ends.
  static auto& mutex = *new std::mutex;
  static auto& counters = *new std::map<std::string, Counter>;
  std::lock_guard lock(mutex);
  return counters[name];
}

Entry enter(Counter& function) {
  static Counter &inert = counter("inert"), &calls = counter("calls");
  // Not atomic increments, whose cost would count as the caller's.
  const auto bump = [](Counter& count) {
    count.value.store(count.value.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  };
  bump(function);
  bump(calls);
  if (inert.value) return Entry::Skip;
  return function.fails_in >= 0 && function.fails_in-- == 0 ? Entry::Fail : Entry::Proceed;
}

void violation(const std::string& what) {
  std::fprintf(stderr, "GPU double: VIOLATION: %s\n", what.c_str());
  std::_Exit(99);
}

}  // namespace fake_gpu

void fake_set(const char* name, long value) { fake_gpu::counter(name).value = value; }
long fake_get(const char* name) { return fake_gpu::setting(name); }
void fake_fail(const char* function, long skip) { fake_gpu::counter(function).fails_in = skip; }
