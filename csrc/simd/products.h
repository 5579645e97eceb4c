// The thin matrix products, as register-tiled micro-kernels. Row counts are multiples of kTile.
#pragma once

#include "simd/vec.h"

namespace lf::LF_TARGET {

constexpr int kTile = 4;
constexpr int kTileVectors = kRegisters / 8;  // half the registers accumulate

// Classes in a block, and rows in a tile. Shorter blocks would fit the first-level cache, but
// read the logits in runs too short for the hardware's prefetcher. Longer ones slow small calls.
constexpr Index kBlock = 512;
constexpr int kTileRows = 8;
// The row stride of every such array. The extra line keeps a column out of a single cache set.
constexpr Index kPitch = kBlock + 64 / sizeof(Real);
using BlockPitch = std::integral_constant<Index, kPitch>;

// The rows of a tensor that the next tile will need. The products prefetch them a line at a time,
// which hides the memory's latency; a burst of prefetches only waits for it.
struct Upcoming {
  std::uintptr_t start = 0;  // not a pointer, since it may lie outside the tensor
  Index row_bytes = 0, element_bytes = 0;

  static Upcoming at(const Matrix& tensor, Index row, Index col) {
    const Index size = lf::element_bytes(tensor.dtype), stride = tensor.stride * size;
    return {reinterpret_cast<std::uintptr_t>(tensor.data) + row * stride + col * size, stride,
            size};
  }

  LF_INLINE void prefetch(Index row, Index col) const {
    const std::uintptr_t address = start + row * row_bytes + col * element_bytes;
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }
};

// out[i][j] += ⟨a[i], b[j]⟩ for i < rows and first ≤ j < units. `rows` need not be a multiple of
// kTile, but `a` must be readable up to one.
template <class Pitch = BlockPitch>
LF_APART void add_dots(const Real* a, int rows, const Real* b, Index units, Index padded, Real* out,
                       Upcoming next, Index first = 0, Pitch pitch = {}) {
  constexpr int kCount = kTile * kTileVectors;
  for (int i0 = 0; i0 < rows; i0 += kTile) {
    for (Index j0 = first / kTile * kTile; j0 < units; j0 += kTileVectors) {
      Vec sums[kCount] = {};
      const Real *left = a + i0 * pitch, *right = b + j0 * pitch;
      for (Index k = 0; k < padded; k += kLanes) {
        next.prefetch(i0 + j0 / kTileVectors % kTile, k);
        Vec column[kTileVectors];
        LF_UNROLL for (int j = 0; j < kTileVectors; ++j)
          column[j] = load(right + j * pitch + k);
        LF_UNROLL for (int i = 0; i < kTile; ++i) {
          const Vec row = in_register(load(left + i * pitch + k));
          LF_UNROLL for (int j = 0; j < kTileVectors; ++j) {
            sums[i * kTileVectors + j] += row * column[j];
          }
        }
      }
      Real dots[kCount];
      LF_UNROLL for (int n = 0; n < kCount; n += kLanes)
        store(dots + n, sum_each(sums + n));
      LF_UNROLL for (int i = 0; i < kTile; ++i) {
        if (i0 + i >= rows) break;
        Real* to = out + (i0 + i) * units + j0;
        LF_UNROLL for (int j = 0; j < kTileVectors; ++j)
          to[j] += dots[i * kTileVectors + j];
      }
    }
  }
}

// The small matrix of a product: entry (i, k) is data[i * row_step + k * depth_step].
struct Coefficients {
  const Real* data;
  Index row_step, depth_step, depth;
};

namespace detail {

template <int kVectors, class Finish, class Pitch>
LF_INLINE void combine_tile(Coefficients a, const Real* b, Index i0, Index col, Finish finish,
                            Pitch pitch) {
  Vec sums[kTile][kVectors] = {};
  const Real *left = a.data + i0 * a.row_step, *right = b + col;
  for (Index k = 0; k < a.depth; ++k, left += a.depth_step, right += pitch) {
    Vec row[kVectors];
    LF_UNROLL for (int j = 0; j < kVectors; ++j)
      row[j] = load(right + j * kLanes);
    LF_UNROLL for (int i = 0; i < kTile; ++i) {
      const Vec factor = splat(left[i * a.row_step]);
      LF_UNROLL for (int j = 0; j < kVectors; ++j)
        sums[i][j] += factor * row[j];
    }
  }
  LF_UNROLL for (int i = 0; i < kTile; ++i) {
    LF_UNROLL for (int j = 0; j < kVectors; ++j) { finish(i0 + i, col + j * kLanes, sums[i][j]); }
  }
}

}  // namespace detail

// Forms Σ_k a(i, k) · b[k] for each i < rows, and hands each vector of it to
// finish(i, column, vector).
template <class Finish, class Pitch = BlockPitch>
LF_APART void combine(Coefficients a, Index rows, const Real* b, Index padded, Finish finish,
                      Pitch pitch = {}) {
  constexpr Index kPanel = kTileVectors * kLanes;
  Index col = 0;
  for (; col + kPanel <= padded; col += kPanel) {
    for (Index i = 0; i < rows; i += kTile) {
      detail::combine_tile<kTileVectors>(a, b, i, col, finish, pitch);
    }
  }
  for (; col < padded; col += kLanes) {
    for (Index i = 0; i < rows; i += kTile) detail::combine_tile<1>(a, b, i, col, finish, pitch);
  }
}

// sums[i] += Σ_k a(i, k) · b[k].
template <class Pitch = BlockPitch>
void add_product(Coefficients a, Index rows, const Real* b, Index padded, Real* sums,
                 Pitch pitch = {}) {
  const auto add = [sums, pitch](Index i, Index col, Vec sum) {
    store(sums + i * pitch + col, load(sums + i * pitch + col) + sum);
  };
  combine(a, rows, b, padded, add, pitch);
}

}  // namespace lf::LF_TARGET
