// The Python entry points of the Weston-Watkins solver. They trust nothing about their arrays.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <chrono>
#include <stdexcept>

#include "svc_solver.h"

namespace nb = nanobind;

namespace lf::svc {
namespace {

template <class T, size_t Dims = 1>
using Array = nb::ndarray<T, nb::ndim<Dims>, nb::c_contig, nb::device::cpu>;

// A descent aims at this share of the last gap, but no lower than this share of the goal.
constexpr double kGapShare = 0.1, kGoalShare = 0.3;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void validate(const Problem& problem, size_t entries) {
  require(problem.classes >= 2 && problem.classes <= INT32_MAX,
          "weights must have from 2 to 2**31 - 1 rows");
  require(problem.starts[0] == 0 && problem.starts[problem.examples] == int64_t(entries),
          "starts must run from 0 to the number of values");
  require(std::is_sorted(problem.starts, problem.starts + problem.examples + 1),
          "starts must not decrease");
  for (size_t i = 0; i < problem.examples; ++i) {
    require(size_t(problem.labels[i]) < problem.classes, "labels must index the rows of weights");
    require(problem.caps[i] > 0 && std::isfinite(problem.caps[i]),
            "caps must be finite and above 0");
    int32_t previous = -1;
    for (int64_t e = problem.starts[i]; e < problem.starts[i + 1]; ++e) {
      const int32_t column = problem.columns[e];
      require(column > previous && size_t(column) < problem.features,
              "a row's columns must increase, and index the columns of weights");
      require(std::isfinite(problem.values[e]), "values must be finite");
      previous = column;
    }
  }
}

// Runs Python's signal handlers, but seldom: waiting for the GIL can take milliseconds.
class SignalCheck {
  using Clock = std::chrono::steady_clock;
  Clock::time_point last_ = Clock::now();

 public:
  void operator()() {
    if (Clock::now() - last_ < std::chrono::milliseconds(100)) return;
    nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    last_ = Clock::now();
  }
};

nb::tuple fit(Array<const int64_t> starts, Array<const int32_t> columns, Array<const double> values,
              Array<const int32_t> labels, Array<const double> caps, Array<double, 2> weights,
              double tolerance, int64_t max_iterations, uint64_t seed, nb::callable report) {
  require(starts.size() == labels.size() + 1 && caps.size() == labels.size(),
          "labels and caps must have one entry for each row, and starts one more");
  require(columns.size() == values.size(), "columns and values must have one length");
  const Problem problem{labels.size(),  weights.shape(1), weights.shape(0), starts.data(),
                        columns.data(), values.data(),    labels.data(),    caps.data()};
  int64_t iterations = 0;
  Progress progress;
  {
    nb::gil_scoped_release unlocked;
    validate(problem, values.size());
    Solver solver(problem, weights.data(), seed, SignalCheck());
    progress = solver.survey();
    // An objective that overflowed fails this test too, and the caller sees it.
    while (progress.gap > tolerance * progress.primal && iterations < max_iterations) {
      solver.descend(std::max(kGapShare * progress.gap, kGoalShare * tolerance * progress.primal));
      progress = solver.survey();
      ++iterations;
      nb::gil_scoped_acquire gil;
      report(iterations, progress.primal, progress.gap);
    }
  }
  return nb::make_tuple(iterations, progress.primal, progress.gap);
}

void subproblem(Array<double> v, double cap) {
  require(cap > 0 && std::isfinite(cap), "cap must be finite and above 0");
  std::vector<double> sorted(v.size());
  solve_subproblem(v.data(), v.size(), cap, sorted.data());
}

}  // namespace
}  // namespace lf::svc

void bind_svc(nb::module_& module) {
  using namespace nb::literals;
  module.def("svc_fit", &lf::svc::fit, "starts"_a, "columns"_a, "values"_a, "labels"_a, "caps"_a,
             "weights"_a.noconvert(), "tolerance"_a, "max_iterations"_a, "seed"_a, "report"_a,
             "Fill `weights` from CSR rows. Returns the iterations, the objective and its gap.");
  module.def("svc_subproblem", &lf::svc::subproblem, "v"_a.noconvert(), "cap"_a,
             "Solve one example's block of the dual, in place.");
}
