// How the work of an epilogue is shared among blocks and threads.
#pragma once

#include "kernels/epilogue.h"

namespace trtc {

constexpr unsigned kWarpThreads = 32;
// With more, the fused all-reduce has too few registers for a packet from each of 8 ranks.
constexpr unsigned kMaxBlockThreads = 512;
// The most packets of a row that one thread holds in registers.
constexpr unsigned kHeldPackets = 4;

enum class Form {
  // No step needs a whole row, so any thread takes any packet.
  Flat,
  // A block takes a row, and holds it in registers. Everything is aligned.
  HeldRows,
  // A block takes a row, and goes over it in the output's memory once for each step. Any width and alignment.
  StoredRows,
};

struct Geometry {
  Form form;
  // Whole warps. The order of a norm's additions follows this alone, and it follows only the width. So a row's bits
  // depend neither on the number of rows nor on the form, which may differ between ranks.
  unsigned threads;
  // How many blocks could be kept busy.
  size_t blocks;
};

// The threads of a block take about `packets_per_thread` of a row each.
TRTC_EXPORT Geometry geometry_of(const BoundEpilogue& epilogue, unsigned packets_per_thread);

// The fewest rows that end where a packet ends.
__host__ __device__ inline size_t rows_in_tile(size_t width, size_t lanes) {
  size_t rows = 1;
  while (rows * width % lanes != 0) rows *= 2;
  return rows;
}

}  // namespace trtc
