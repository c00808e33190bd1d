#include "harness.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <numeric>
#include <thread>

#include "include/trt_collectives.h"

namespace harness {
namespace {

constexpr size_t kGuardBytes = 64;
constexpr char kPattern = 0x5A;
std::filesystem::path shared_folder;

int from_environment(const char* name, int fallback) {
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : fallback;
}

template <typename Visit>
void with_element(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::Bool:
    case DType::UInt8: return visit(uint8_t{});
    case DType::Int8: return visit(int8_t{});
    case DType::Int32: return visit(int32_t{});
    case DType::UInt32: return visit(uint32_t{});
    case DType::Int64: return visit(int64_t{});
    case DType::UInt64: return visit(uint64_t{});
    case DType::Float16: return visit(__half{});
    case DType::BFloat16: return visit(__nv_bfloat16{});
    case DType::Float32: return visit(float{});
    case DType::Float64: return visit(double{});
    case DType::Float8E4M3: return visit(__nv_fp8_e4m3{});
    case DType::Float8E5M2: return visit(__nv_fp8_e5m2{});
  }
}

void copy(void* to, const void* from, size_t bytes) {
  if (bytes > 0) TRTC_CHECK(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault, nullptr);
  synchronize();
}

}  // namespace

std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

int rank() { return from_environment("OMPI_COMM_WORLD_RANK", from_environment("RANK", 0)); }
int world_size() { return from_environment("OMPI_COMM_WORLD_SIZE", from_environment("WORLD_SIZE", 1)); }

Ranks world() {
  Ranks ranks(world_size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

// Through the C interface, as a server would, with a file to carry the id.
void connect_group(const Ranks& ranks) {
  static int groups = 0;
  const auto file = shared_folder / std::to_string(groups++);
  const auto position = std::find(ranks.begin(), ranks.end(), rank()) - ranks.begin();
  if (position == static_cast<long>(ranks.size())) return;
  TrtCollectivesUniqueId id;
  if (position == 0) {
    EXPECT(trtCollectivesGetUniqueId(&id) == 0, trtCollectivesLastError());
    std::ofstream(file.string() + ".part", std::ios::binary).write(id.bytes, sizeof id.bytes);
    std::filesystem::rename(file.string() + ".part", file);
  }
  while (!std::filesystem::exists(file)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  std::ifstream(file, std::ios::binary).read(id.bytes, sizeof id.bytes);
  EXPECT(trtCollectivesConnect(ranks.data(), ranks.size(), position, &id, 60'000) == 0, trtCollectivesLastError());
}

Collective collective_on(const Ranks& ranks, Kind kind, Reduction reduction) {
  Collective collective;
  collective.kind = kind;
  collective.ranks = ranks;
  collective.position = std::find(ranks.begin(), ranks.end(), rank()) - ranks.begin();
  collective.reduction = reduction;
  return collective;
}

void expect_error(const std::string& fragment, const std::function<void()>& body) {
  std::string message = "no error";
  try {
    body();
  } catch (const Error& error) {
    message = error.what();
  }
  EXPECT(message.find(fragment) != std::string::npos, "for '", fragment, "', but got: ", message);
}

void synchronize() { TRTC_CHECK(cudaStreamSynchronize, nullptr); }

void note_fallback(const std::string& reason) { std::cout << "FALLBACK: " + reason + "\n" << std::flush; }

Tensor::Tensor(DType dtype, size_t elements, bool is_skewed)
    : dtype(dtype), elements(elements), lead_(kGuardBytes + is_skewed * size_of(dtype)) {
  const size_t bytes = lead_ + elements * size_of(dtype) + kGuardBytes;
  TRTC_CHECK(cudaMalloc, &memory_, bytes);
  TRTC_CHECK(cudaMemsetAsync, memory_, kPattern, bytes, nullptr);
}

Tensor::Tensor(DType dtype, const std::vector<double>& values) : Tensor(dtype, values.size()) { write(values); }

char* Tensor::data() const { return static_cast<char*>(memory_) + lead_; }

void Tensor::write(const std::vector<double>& values) {
  with_element(dtype, [&](auto element) {
    std::vector<decltype(element)> converted;
    for (double value : values) converted.push_back(static_cast<decltype(element)>(value));
    copy(data(), converted.data(), elements * sizeof element);
  });
}

void Tensor::write_bytes(const std::string& bytes) { copy(data(), bytes.data(), bytes.size()); }

std::string Tensor::read_bytes() const {
  const size_t size = elements * size_of(dtype);
  std::string bytes(lead_ + size + kGuardBytes, '\0');
  copy(bytes.data(), memory_, bytes.size());
  EXPECT(bytes.substr(0, lead_) + bytes.substr(lead_ + size) == std::string(lead_ + kGuardBytes, kPattern), "guards");
  return bytes.substr(lead_, size);
}

std::vector<double> Tensor::read() const {
  const std::string bytes = read_bytes();
  std::vector<double> values;
  with_element(dtype, [&](auto element) {
    for (size_t i = 0; i < elements; ++i) {
      std::memcpy(static_cast<void*>(&element), &bytes[i * sizeof element], sizeof element);
      values.push_back(static_cast<double>(element));
    }
  });
  return values;
}

void launch(const Collective& collective, const Tensor& input, const Tensor& output, int64_t rows) {
  Launcher launcher(collective, 1);
  const int64_t row_elements = rows ? input.elements / rows : 1;
  launcher.operands()[0] = {input.data(), output.data(), input.dtype, rows, row_elements};
  launcher.launch(nullptr);
}

}  // namespace harness

// Arguments: an empty folder that all ranks see, and the prefix of the tests to run. With none, it lists the tests.
int main(int count, char** arguments) {
  using namespace harness;
  if (count == 1) {
    for (const auto& [name, test] : tests()) std::cout << name << "\n";
    return 0;
  }
  if (count != 3) return 2;
  // Streams that share a hardware queue wait for each other, and ranks that are streams would then deadlock.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  shared_folder = arguments[1];
  int devices = 1, passed = 0;
  TRTC_CHECK(cudaGetDeviceCount, &devices);
  TRTC_CHECK(cudaSetDevice, rank() % devices);
  for (const auto& [name, test] : tests()) {
    if (name.rfind(arguments[2], 0) != 0) continue;
    try {
      if (rank() == 0) std::cout << "running " << name << std::endl;
      test();
      disconnect();
      ++passed;
    } catch (const std::exception& error) {
      std::cerr << "FAILED " << name << " on rank " << rank() << ": " << error.what() << std::endl;
      std::_Exit(1);
    }
  }
  return passed > 0 ? 0 : 3;
}
