// Fetches what the next tile needs while this one is at work. A few lines at a time hide the
// memory's latency; a burst of prefetches only waits for it.
#pragma once

#include "simd/vec.h"

namespace lf::LF_TARGET {

class Prefetcher {
 public:
  // Starts a new list, to be fetched in the course of so many vector operations.
  void restart(Index work) {
    work_ = work;
    at_ = end_ = lines_ = next_ = count_ = 0;
  }

  void add(const Matrix& tensor, Index row, Index col, Index n) {
    if (!tensor || count_ == kMostSpans) return;
    const Index size = element_bytes(tensor.dtype);
    const Address start = Address(tensor.data) + (row * tensor.stride + col) * size;
    spans_[count_++] = {start / kLine * kLine, start + n * size};
    lines_ += n * size / kLine + 1;
  }

  // The lines that are due in so many vector operations. It errs towards finishing early.
  int share(Index work) const {
    return least(kMostAtOnce, 9 * lines_ * work / (8 * work_ + 1) + 1);
  }

  LF_INLINE void fetch(int lines) {
    if (at_ >= end_) {
      if (next_ == count_) return;
      at_ = spans_[next_].begin, end_ = spans_[next_].end;
      ++next_;
    }
    Address at = at_;
    at_ += lines * kLine;
    _Pragma("GCC unroll 1") do {
      __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    } while ((at += kLine) < at_);
  }

 private:
  using Address = std::uintptr_t;  // not a pointer, since it may pass the tensor's end
  static constexpr Index kLine = 64, kMostSpans = 48, kMostAtOnce = 32;

  struct {
    Address begin, end;
  } spans_[kMostSpans];
  Address at_ = 0, end_ = 0;
  Index lines_ = 0, work_ = 0;
  int next_ = 0, count_ = 0;
};

// One row of a tensor, which a loop over another row's classes fetches in step with them.
class RowAhead {
 public:
  RowAhead() = default;  // fetches nothing new
  RowAhead(const Matrix& tensor, Index row)
      : size_(element_bytes(tensor.dtype)),
        start_(std::uintptr_t(tensor.data) + row * tensor.stride * size_) {}

  LF_INLINE void fetch(Index col) const {
    __builtin_prefetch(reinterpret_cast<const void*>(start_ + col * size_), 0, 2);
  }

 private:
  Index size_ = 0;
  std::uintptr_t start_ = std::uintptr_t(&kInf);
};

}  // namespace lf::LF_TARGET
