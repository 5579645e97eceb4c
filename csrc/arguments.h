// Python's arguments as a Call. Whatever the kernels cannot take is refused here, tersely: it is
// legendretron_fast/_core/checks.py that explains a fault to the user.
#pragma once

#include "array.h"
#include "call.h"

namespace lf {

// The fields of an `Options`. `exchange` is None, or takes a NumPy array to sum over the shards;
// it must outlive the call.
Call read_options(const nanobind::tuple& options, int threads, nanobind::handle exchange);

// `array`, which must have this shape.
Matrix as_matrix(const Array& array, Index rows, Index cols, const char* name);

void read_input(Call& call, const Array& input);
void read_target(Call& call, const Array& target, const Array& weight);
void read_parameters(Call& call, const Array& rows, const Array& scalars, const Array& link);
void read_allowed(Call& call, const Array& allowed);
void read_classes(Call& call, const Array& classes);
// These two follow the input, the target and the parameters.
void read_saved(Call& call, const Array& saved);
void read_gradients(Call& call, const Array& d_input, const Array& d_target, const Array& d_rows,
                    const Array& d_scalars, const Array& d_link);
// The loss or its upstream gradient: `count` values, or one if it is reduced.
Matrix as_losses(const Call& call, const Array& array, Index count);
// A contiguous array of any shape, as one row.
Matrix as_flat(const Array& array, const char* name);

void require(bool condition, const char* name);

}  // namespace lf
