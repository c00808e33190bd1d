#include "double/control.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "double/device.h"

namespace gpu_double {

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

}  // namespace gpu_double

void double_set(const char* name, long value) { gpu_double::counter(name).value = value; }
long double_get(const char* name) { return gpu_double::setting(name); }
void double_fail(const char* function, long skip) { gpu_double::counter(function).fails_in = skip; }
