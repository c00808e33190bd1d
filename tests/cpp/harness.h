// What the C++ tests share. Each runs on every rank of a job, on a GPU or on the fake.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/connections.h"
#include "core/launcher.h"

#define EXPECT(condition, ...) \
  if (!(condition)) ::trtc::fail(__FILE__, ":", __LINE__, ": expected " #condition " ", __VA_ARGS__)

#define TEST(name)                                                                   \
  static void name();                                                                \
  static const bool name##_is_listed = harness::tests().emplace(#name, name).second; \
  static void name()

namespace harness {

using namespace trtc;

std::map<std::string, void (*)()>& tests();
int rank();
int world_size();
Ranks world();

// Connects the ranks; those that are not members only keep count.
void connect_group(const Ranks& ranks);
Collective collective_on(const Ranks& ranks, Kind kind, Reduction reduction = Reduction::None);

void expect_error(const std::string& fragment, const std::function<void()>& body);
void synchronize();
// The test goes on, but not on the path that it is there for, so its passing proves less.
void note_fallback(const std::string& reason);

// Device memory between guard bytes, written and read as numbers.
class Tensor {
 public:
  // Filled with a pattern that is no test's result. A skewed one starts an element after an aligned address.
  Tensor(DType dtype, size_t elements, bool is_skewed = false);
  Tensor(DType dtype, const std::vector<double>& values);
  Tensor(DType dtype, std::initializer_list<double> values) : Tensor(dtype, std::vector<double>(values)) {}
  ~Tensor() { cudaFree(memory_); }
  Tensor(const Tensor&) = delete;

  char* data() const;
  void write(const std::vector<double>& values);
  // Synchronizes, and checks the guards.
  std::vector<double> read() const;
  void write_bytes(const std::string& bytes);
  std::string read_bytes() const;

  const DType dtype;
  const size_t elements;

 private:
  size_t lead_;
  void* memory_ = nullptr;
};

// Launches on the default stream, with the tensors cut into `rows` rows.
void launch(const Collective& collective, const Tensor& input, const Tensor& output, int64_t rows);

}  // namespace harness
