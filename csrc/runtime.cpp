#include "runtime.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>

#if defined(__linux__)
#include <sys/mman.h>
#endif
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace lf {
namespace {

constexpr std::uintptr_t kAlignment = 64;
constexpr std::uintptr_t kHugePage = 2 << 20;

// A peaked row is mostly subnormal probabilities, which many processors handle in microcode.
class FlushSubnormals {
 public:
#if defined(__x86_64__)
  FlushSubnormals() : mode_(_mm_getcsr()) { _mm_setcsr(mode_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(mode_); }

 private:
  unsigned mode_;
#else
  FlushSubnormals() {}  // Arm handles them at full speed
#endif
};

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  if (bytes < 2 * kHugePage) return;
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  const auto begin = (start + kHugePage - 1) / kHugePage * kHugePage;
  const auto end = (start + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // a hint: may fail
#endif
}

}  // namespace

void run_tasks(int count, [[maybe_unused]] int threads, void (*task)(const void*, int),
               const void* context) {
  if (count == 1) {
    FlushSubnormals flush;
    return task(context, 0);
  }
  std::exception_ptr error;
  std::mutex guard;
  // Always the whole team: libgomp ends the threads that a smaller one leaves out.
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(static, 1)
#endif
  for (int i = 0; i < count; ++i) {
    try {
      FlushSubnormals flush;
      task(context, i);
    } catch (...) {
      const std::lock_guard<std::mutex> lock(guard);
      error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

Range piece(Index size, Index unit, int part, int parts) {
  const Index units = (size + unit - 1) / unit;
  const auto cut = [&](Index i) { return std::min(size, units * i / parts * unit); };
  return {cut(part), cut(part + 1)};
}

void prefer_huge_pages(const Matrix& output) {
  advise_huge_pages(output.data, output.rows * output.cols * element_bytes(output.dtype));
}

void throw_bad_label(Index label, Index row, Index classes, Index ignore_index) {
  using std::to_string;
  throw std::out_of_range("target " + to_string(label) + " is out of bounds in row " +
                          to_string(row) + ": labels must be from 0 to " + to_string(classes - 1) +
                          ", or ignore_index (" + to_string(ignore_index) + ")");
}

// Aligned by hand, with the offset in the byte before: glibc's aligned allocation misses its
// per-thread cache and fragments the heap, which a small batch feels.
void* allocate(std::size_t bytes, bool zeroed) {
  if (bytes == 0) return nullptr;
  auto* block = static_cast<unsigned char*>(std::malloc(bytes + kAlignment));
  if (!block) throw std::bad_alloc();
  const auto offset = kAlignment - reinterpret_cast<std::uintptr_t>(block) % kAlignment;
  unsigned char* memory = block + offset;
  memory[-1] = static_cast<unsigned char>(offset);
  advise_huge_pages(memory, bytes);
  if (zeroed) std::memset(memory, 0, bytes);
  return memory;
}

void release(void* memory) {
  auto* bytes = static_cast<unsigned char*>(memory);
  if (bytes) std::free(bytes - bytes[-1]);
}

}  // namespace lf
