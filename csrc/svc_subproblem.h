// One example's block of the Weston-Watkins dual, solved exactly in O(k log k):
//
//   minimise (|b|² + (Σ b)²) / 2 − v·b   over 0 ≤ b ≤ cap.
//
// Wang & Scott, "An Exact Solver for the Weston-Watkins SVM Subproblem", ICML 2021. The solution is
// b_j = clip(v_j − g, 0, cap) with g = Σ b. One sweep finds g, in place of the paper's exact tests
// of the optimality conditions, which rounding can defeat.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>

namespace lf::svc {

// Turns v into b. `sorted` is scratch for `size` numbers. A NaN in v gives 0.
inline void solve_subproblem(double* v, size_t size, double cap, double* sorted) {
  // As g ≤ size·cap, a larger v_j saturates anyway, and would only swamp the running sum.
  const double ceiling = double(size + 1) * cap;
  double largest = 0;
  for (size_t j = 0; j < size; ++j) {
    v[j] = v[j] > 0 ? std::min(v[j], ceiling) : 0;
    largest = std::max(largest, v[j]);
  }
  // The largest entry alone raises g this far, so smaller ones stay at 0 and need no sorting.
  const double floor = std::min(largest / 2, cap);
  size_t count = 0;
  for (size_t j = 0; j < size; ++j) {
    sorted[count] = v[j];
    count += v[j] > floor;
  }
  std::sort(sorted, sorted + count, std::greater<>());

  // As g falls, entry j leaves 0 at g = v_j and reaches the cap at g = v_j − cap. Between two such
  // events, g = Σ b solves to (Σ free v + cap · saturated) / (free + 1).
  size_t entered = 0, saturated = 0;
  double sum = 0, share = 1;
  while (saturated < count) {
    const double saturation = sorted[saturated] - cap;
    const bool enters = entered < count && sorted[entered] >= saturation;
    const double event = enters ? sorted[entered] : saturation;
    if (sum >= event * share) break;
    if (enters) {
      sum += event, ++entered;
    } else {
      sum -= event, ++saturated;
    }
    share = double(entered - saturated + 1);
  }
  const double g = sum / share;
  for (size_t j = 0; j < size; ++j) v[j] = std::clamp(v[j] - g, 0.0, cap);
}

}  // namespace lf::svc
