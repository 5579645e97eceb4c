// legendretron_fast._cpu. Each kernel takes (options, threads, exchange), then its tensors or
// None, and writes into the last of them. libtorch is not linked.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "isa.h"
#include "runtime.h"

namespace nb = nanobind;

void bind_noise(nb::module_& m);
void bind_svc(nb::module_& m);

namespace lf {
namespace {

using A = const Array&;

void launch(Operation operation, const Call& call) {
  const nb::gil_scoped_release unlocked;
  for (const Matrix* output : {&call.result, &call.d_input, &call.d_target, &call.d_rows}) {
    prefer_huge_pages(*output);
  }
  run(operation, call);
}

Matrix like_input(const Call& call, A array, const char* name) {
  require(array.is_valid(), name);
  return as_matrix(array, call.input.rows, call.input.cols, name);
}

void read_loss(Call& call, A input, A target, A weight, A rows, A scalars, A link) {
  read_input(call, input);
  read_target(call, target, weight);
  read_parameters(call, rows, scalars, link);
  require(call.link || call.loss != Loss::kCanonical, "link");
}

template <bool kDifferentiable>
void loss_forward(Call call, A input, A target, A weight, A rows, A scalars, A link, A saved,
                  A loss) {
  read_loss(call, input, target, weight, rows, scalars, link);
  read_saved(call, saved);
  call.differentiable = kDifferentiable;
  call.result = as_losses(call, loss, call.input.rows);
  launch(Operation::kLossForward, call);
}

void loss_backward(Call call, A input, A target, A weight, A rows, A scalars, A link, A saved,
                   A grad, A d_input, A d_target, A d_rows, A d_scalars, A d_link) {
  read_loss(call, input, target, weight, rows, scalars, link);
  read_saved(call, saved);
  call.differentiable = true;
  call.grad = as_losses(call, grad, call.input.rows);
  read_gradients(call, d_input, d_target, d_rows, d_scalars, d_link);
  launch(Operation::kLossBackward, call);
}

void loss_with_gradients(Call call, A input, A target, A weight, A rows, A scalars, A link,
                         A loss, A d_input, A d_rows, A d_scalars, A d_link) {
  read_loss(call, input, target, weight, rows, scalars, link);
  read_gradients(call, d_input, {}, d_rows, d_scalars, d_link);
  require(bool(call.d_input), "d_input");
  require(call.rows ? call.d_rows && call.d_scalars : !call.plus, "rows");
  require(!call.target && call.smoothing == 0, "target");
  require(call.reduction != Reduction::kNone && !call.shard.all_reduce, "options");
  call.result = as_losses(call, loss, call.input.rows);
  launch(Operation::kLossWithGradients, call);
}

void read_net(Call& call, A input, A rows, A scalars, A saved) {
  require(rows.is_valid(), "rows");
  read_input(call, input);
  read_parameters(call, rows, scalars, {});
  read_saved(call, saved);
}

void net_forward(Call call, A input, A rows, A scalars, A saved, A z) {
  read_net(call, input, rows, scalars, saved);
  call.result = like_input(call, z, "z");
  launch(Operation::kNetForward, call);
}

void net_backward(Call call, A input, A rows, A scalars, A saved, A grad, A d_input, A d_rows,
                  A d_scalars) {
  read_net(call, input, rows, scalars, saved);
  call.grad = like_input(call, grad, "grad");
  read_gradients(call, d_input, {}, d_rows, d_scalars, {});
  launch(Operation::kNetBackward, call);
}

void read_squash(Call& call, A input, A link, A saved) {
  read_input(call, input);
  read_parameters(call, {}, {}, link);
  read_saved(call, saved);
  require(call.link || call.loss == Loss::kEntmax, "link");
  call.smoothing = call.z_loss = 0;
  call.fenchel_young = false;
}

void squash_forward(Call call, A input, A link, A saved, A result) {
  read_squash(call, input, link, saved);
  call.result = like_input(call, result, "result");
  launch(Operation::kSquashForward, call);
}

void squash_backward(Call call, A input, A link, A saved, A grad, A d_input, A d_link) {
  read_squash(call, input, link, saved);
  call.grad = like_input(call, grad, "grad");
  read_gradients(call, d_input, {}, {}, {}, d_link);
  launch(Operation::kSquashBackward, call);
}

template <Prediction kPrediction>
void predict(Call call, A input, A rows, A scalars, A link, A allowed, A result) {
  read_input(call, input);
  read_parameters(call, rows, scalars, link);
  read_allowed(call, allowed);
  require(!call.shard.all_reduce && result.is_valid(), "result");
  if (kPrediction == Prediction::kClass) {
    require(bool(call.rows), "rows");
    read_classes(call, result);
  } else {
    require(call.link || (call.rows && call.loss == Loss::kSoftmax), "link");
    call.result = as_matrix(result, call.input.rows, call.input.cols + call.plus, "result");
  }
  call.pinned |= !call.link;  // softmax is then the link that has only its fixed term
  call.fenchel_young = false;
  const nb::gil_scoped_release unlocked;
  prefer_huge_pages(call.result);
  run(kPrediction, call);
}

Matrix flat_like_input(const Call& call, A array, const char* name) {
  const Matrix matrix = as_flat(array, name);
  require(!matrix || matrix.cols == call.input.cols, name);
  return matrix;
}

// Returns the loss, or its upstream gradient.
Matrix read_gev(Call& call, A input, A target, A weight, A pos_weight, A loss) {
  require(input.is_valid() && target.is_valid() && loss.is_valid(), "input");
  call.input = as_flat(input, "input");
  call.target = flat_like_input(call, target, "target");
  call.weight = as_flat(weight, "weight");
  call.pos_weight = as_flat(pos_weight, "pos_weight");
  for (const Matrix* cycle : {&call.weight, &call.pos_weight}) {
    require(!*cycle || cycle->cols > 0 || call.input.cols == 0, "weight");
  }
  return call.reduction == Reduction::kNone ? flat_like_input(call, loss, "loss")
                                            : as_losses(call, loss, 1);
}

void gev_forward(Call call, A input, A target, A weight, A pos_weight, A loss) {
  call.result = read_gev(call, input, target, weight, pos_weight, loss);
  launch(Operation::kGevForward, call);
}

void gev_backward(Call call, A input, A target, A weight, A pos_weight, A grad, A d_input,
                  A d_target) {
  call.grad = read_gev(call, input, target, weight, pos_weight, grad);
  call.d_input = flat_like_input(call, d_input, "d_input");
  call.d_target = flat_like_input(call, d_target, "d_target");
  launch(Operation::kGevBackward, call);
}

template <class>
auto optional() {
  return nb::arg().none();
}

template <class... Arrays>
void bind_kernel(nb::module_& m, const char* name, void (*kernel)(Call, Arrays...)) {
  const auto bound = [kernel](const nb::tuple& options, int threads, nb::handle exchange,
                              Arrays... arrays) {
    kernel(read_options(options, threads, exchange), arrays...);
  };
  m.def(name, bound, nb::arg(), nb::arg(), nb::arg().none(), optional<Arrays>()...);
}

}  // namespace
}  // namespace lf

NB_MODULE(_cpu, m) {
  using namespace lf;
  connect_to_torch();
  bind_kernel(m, "loss_forward", loss_forward<true>);
  bind_kernel(m, "loss_value", loss_forward<false>);
  bind_kernel(m, "loss_backward", loss_backward);
  bind_kernel(m, "loss_with_gradients", loss_with_gradients);
  bind_kernel(m, "net_forward", net_forward);
  bind_kernel(m, "net_backward", net_backward);
  bind_kernel(m, "squash_forward", squash_forward);
  bind_kernel(m, "squash_backward", squash_backward);
  bind_kernel(m, "prob", predict<Prediction::kProb>);
  bind_kernel(m, "log_prob", predict<Prediction::kLogProb>);
  bind_kernel(m, "predict", predict<Prediction::kClass>);
  bind_kernel(m, "gev_forward", gev_forward);
  bind_kernel(m, "gev_backward", gev_backward);
  m.def("saved_size", [](Index blocks, Index units, Index terms) {
    const SavedLayout layout(blocks, units, terms);
    return nb::make_tuple(layout.fixed(), layout.per_row());
  });
  m.def("instruction_sets", instruction_sets);
  m.def("instruction_set", instruction_set);
  m.def("use_instruction_set", use_instruction_set);
  m.def("apply_math", [](const char* name, A values) { apply_math(name, as_flat(values, name)); });
  bind_noise(m);
  bind_svc(m);
}
