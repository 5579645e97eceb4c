// The instruction sets that the kernels were compiled for, and the choice among them.
#pragma once

#include <string>
#include <vector>

#include "call.h"
#include "noise.h"

namespace lf {

// Those that this processor runs, narrowest first. The last is used unless another is chosen.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);

void run(Operation operation, const Call& call);
void run(Prediction prediction, const Call& call);
void run(NoiseStep step, const Noise& noise);

// The vector functions of simd/math.h by name, so that tests can hold them to their stated errors.
void apply_math(const char* name, const Matrix& values);

}  // namespace lf
