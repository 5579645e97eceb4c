// Work on the net's packed rows [W; L], and on masks, that every pass through the net shares.
#pragma once

#include "simd/effective.h"
#include "simd/products.h"

namespace lf::LF_TARGET {

// b = Σ κ L.
inline void linear_term(const Real* kappa, int blocks, const Real* linear, Index pitch,
                        Index padded, Real* b) {
  for (Index i = 0; i < padded; i += kLanes) {
    Vec sum = {};
    for (int block = 0; block < blocks; ++block)
      sum += kappa[block] * load(linear + block * pitch + i);
    store(b + i, sum);
  }
}

// Only an earlier block's rows against a later block's units are ever read.
template <class Pitch = BlockPitch>
void add_gram(const NetShape& shape, const Real* w, Index padded, Real* gram,
              Prefetcher& ahead, Pitch pitch = {}) {
  const Index units = shape.padded_units, later = shape.per_block;
  add_dots(w, shape.units - later, w, units, padded, gram, ahead, later, pitch);
  add_dots(w + units * pitch, shape.blocks - 1, w, units, padded, gram + units * units, ahead,
           later, pitch);
}

// sums += S · [W; L], the Gram matrix's share of the gradient, passing over S's zero blocks.
template <class Pitch = BlockPitch>
void add_gram_share(const Real* symmetric, Index size, const Real* w, Index padded, Real* sums,
                    Prefetcher& ahead, Pitch pitch = {}) {
  for (Index e = 0; e < size; e += kTile) {
    const Real* s = symmetric + e * size;
    const auto is_zero = [&](Index k) {
      for (int i = 0; i < kTile; ++i) {
        if (s[i * size + k] != 0) return false;
      }
      return true;
    };
    Index first = 0, end = size;
    while (first < end && is_zero(first)) ++first;
    while (first < end && is_zero(end - 1)) --end;
    if (first == end) continue;
    add_product({s + first, size, 1, end - first}, kTile, w + first * pitch, padded,
                sums + e * pitch, ahead, pitch);
  }
}

// db += Σ dz over a tile's rows. Returns ⟨dz, x⟩, which is the gradient of α, unless x is null.
template <int kRows, class Pitch = BlockPitch>
Real add_columns(const Real* dz, const Real* x, Index padded, Real* db, Pitch pitch = {}) {
  for (Index i = 0; i < padded; i += kLanes) {
    Vec column[2] = {};
    LF_UNROLL for (int r = 0; r < kRows; ++r)
      column[r % 2] += load(dz + r * pitch + i);
    store(db + i, load(db + i) + (column[0] + column[1]));
  }
  if (!x) return 0;
  Vec inner = {};
  for (Index i = 0; i < padded; i += kLanes) {
    Vec products[2] = {};
    LF_UNROLL for (int r = 0; r < kRows; ++r)
      products[r % 2] += load(dz + r * pitch + i) * load(x + r * pitch + i);
    inner += products[0] + products[1];
  }
  return sum_lanes(inner);
}

// Sets the lanes after the first n, up to a whole vector.
inline void fill_padding(Real* values, Index n, Real fill) {
  const Index last = n / kLanes * kLanes;
  if (last < n) store(values + last, keep_first(load(values + last), n - last, fill));
}

// The net reads a mask as 0 and hands it on unchanged, so its dz goes round the net to dx.

inline void clear_masks(const Real* logits, Index padded, Real* values) {
  for (Index i = 0; i < padded; i += kLanes) {
    store(values + i, load(logits + i) <= kMasked ? Vec{} : load(values + i));
  }
}

inline void pass_masks(const Real* logits, Index padded, Real* z) {
  for (Index i = 0; i < padded; i += kLanes) {
    const Vec x = load(logits + i);
    store(z + i, x <= kMasked ? x : load(z + i));
  }
}

// Takes the masks' part out of `dz`, and leaves it in `aside`, with 0 for −inf.
inline void set_masks_aside(const Real* logits, Index padded, Real* dz, Real* aside) {
  for (Index i = 0; i < padded; i += kLanes) {
    store(aside + i, load(logits + i) == -kInf ? Vec{} : load(dz + i));
  }
  clear_masks(logits, padded, dz);
}

inline void put_masks_back(const Real* logits, Index padded, const Real* aside, Real* dx) {
  for (Index i = 0; i < padded; i += kLanes) {
    store(dx + i, load(logits + i) <= kMasked ? load(aside + i) : load(dx + i));
  }
}

}  // namespace lf::LF_TARGET
