#include "isa.h"

#include <atomic>
#include <stdexcept>

namespace lf {
namespace {

struct Kernels {
  void (*rows)(Operation, const Call&);
  void (*prediction)(Prediction, const Call&);
  void (*gev)(Operation, const Call&);
  void (*noise_table)(NoiseStep, const Noise&);
  bool (*math)(const char*, const Matrix&);
};

struct InstructionSet {
  const char* name;
  Kernels f32, f64;
};

}  // namespace

#define LF_DECLARE(space)                        \
  namespace space {                              \
  void run_rows(Operation, const Call&);         \
  void run_prediction(Prediction, const Call&);  \
  void run_gev(Operation, const Call&);          \
  void run_noise_table(NoiseStep, const Noise&); \
  bool run_math(const char*, const Matrix&);     \
  }
#define LF_KERNELS(space) \
  {space::run_rows, space::run_prediction, space::run_gev, space::run_noise_table, space::run_math}
#define LF_SET(isa) \
  InstructionSet { #isa, LF_KERNELS(isa##_float), LF_KERNELS(isa##_double) }

LF_DECLARE(baseline_float)
LF_DECLARE(baseline_double)
#ifdef LF_X86
LF_DECLARE(avx2_float)
LF_DECLARE(avx2_double)
LF_DECLARE(avx512_float)
LF_DECLARE(avx512_double)
#endif

namespace {

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets{LF_SET(baseline)};
#ifdef LF_X86
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back(LF_SET(avx2));
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(LF_SET(avx512));
  }
#endif
  return sets;
}

const std::vector<InstructionSet> supported = detect();
std::atomic<const InstructionSet*> chosen{&supported.back()};

const Kernels& kernels_for(const Matrix& input) {
  const InstructionSet* set = chosen;
  return input.dtype == Dtype::kFloat64 ? set->f64 : set->f32;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& set : supported) names.emplace_back(set.name);
  return names;
}

std::string instruction_set() { return chosen.load()->name; }

void use_instruction_set(const std::string& name) {
  for (const auto& set : supported) {
    if (name == set.name) return chosen.store(&set);
  }
  throw std::invalid_argument("this processor has no instruction set '" + name + "'");
}

void run(Operation operation, const Call& call) {
  const Kernels& kernels = kernels_for(call.input);
  const bool gev = operation == Operation::kGevForward || operation == Operation::kGevBackward;
  (gev ? kernels.gev : kernels.rows)(operation, call);
}

void run(Prediction prediction, const Call& call) {
  kernels_for(call.input).prediction(prediction, call);
}

void run(NoiseStep step, const Noise& noise) {
  kernels_for(noise.chances).noise_table(step, noise);
}

void apply_math(const char* name, const Matrix& values) {
  if (!kernels_for(values).math(name, values)) {
    throw std::invalid_argument(std::string("there is no vector function '") + name + "'");
  }
}

}  // namespace lf
