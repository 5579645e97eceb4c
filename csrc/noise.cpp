// The bindings of the noisy-label loss and its table.
#include "noise.h"

#include "arguments.h"
#include "isa.h"
#include "runtime.h"

namespace nb = nanobind;

namespace lf {
namespace {

using A = const Array&;

template <class T>
T* integers(A array, Index size, const char* name) {
  require(array.is_valid() && array.dtype() == nb::dtype<T>() && array.size() == size, name);
  Index stride = 1;
  for (int i = array.ndim(); i-- > 0; stride *= array.shape(i)) {
    require(size == 0 || array.shape(i) == 1 || array.stride(i) == stride, name);
  }
  require(array.data() || size == 0, name);
  return static_cast<T*>(array.data());
}

void read_rows(Noise& noise, A labels, A sources, A rates) {
  require(sources.is_valid() && sources.ndim() == 2, "sources");
  noise.rows = sources.shape(0);
  noise.slots = sources.shape(1);
  require(noise.slots > 0 && noise.slots <= kMaxSlots, "sources");
  noise.labels = integers<Index>(labels, noise.rows, "target");
  noise.sources = integers<Index>(sources, noise.rows * noise.slots, "sources");
  noise.rates = as_flat(rates, "rates");
  require(noise.rates && noise.rates.cols == noise.rows * (noise.slots + 2), "rates");
  require(element_bytes(noise.rates.dtype) >= 4, "rates");
}

void read_evidence(Noise& noise, A evidence) {
  noise.evidence = as_flat(evidence, "saved");
  require(noise.evidence && noise.evidence.dtype == noise.rates.dtype, "saved");
  require(noise.evidence.cols == noise.rows * (kEvidenceFields + noise.slots), "saved");
}

Noise read_table(A rivals, A counts, A totals) {
  Noise noise;
  require(rivals.is_valid() && rivals.ndim() == 2, "rivals");
  noise.classes = rivals.shape(0);
  require(noise.classes > 0 && noise.classes <= kMaxClasses, "rivals");
  noise.rivals = integers<std::int32_t>(rivals, noise.classes * (kSlots - 1), "rivals");
  noise.counts = integers<Index>(counts, noise.classes * kColumns, "counts");
  noise.totals = integers<Index>(totals, noise.classes + 2, "totals");
  return noise;
}

void launch(NoiseStep step, const Call& call, const Noise& noise) {
  const nb::gil_scoped_release unlocked;
  prefer_huge_pages(call.d_input);
  run(step, call, noise);
}

// `loss` is the result, or in the backward pass its upstream gradient.
template <NoiseStep kStep>
void loss_step(const nb::tuple& options, int threads, A input, A target, A weight, A sources,
               A rates, A saved, A loss, A d_input) {
  Call call = read_options(options, threads, nb::none());
  read_input(call, input);
  read_target(call, target, weight);
  require(call.loss == Loss::kSoftmax && !call.plus && call.smoothing == 0, "options");
  require(kStep != NoiseStep::kWithGradient || call.reduction != Reduction::kNone, "options");
  Noise noise;
  read_rows(noise, target, sources, rates);
  read_evidence(noise, saved);
  require((noise.rates.dtype == Dtype::kFloat64) == (call.input.dtype == Dtype::kFloat64), "rates");
  (kStep == NoiseStep::kBackward ? call.grad : call.result) = as_losses(call, loss, noise.rows);
  call.d_input = as_matrix(d_input, call.input.rows, call.input.cols, "d_input");
  require(bool(call.d_input) == (kStep != NoiseStep::kForward), "d_input");
  launch(kStep, call, noise);
}

void look_up(int threads, A rivals, A counts, A totals, A labels, A sources, A rates) {
  Noise noise = read_table(rivals, counts, totals);
  read_rows(noise, labels, sources, rates);
  require(noise.slots == kSlots && threads > 0, "sources");
  Call call;
  call.threads = threads;
  launch(NoiseStep::kLookUp, call, noise);
}

void tally(A rivals, A counts, A totals, A labels, A sources, A rates, A evidence, A counted) {
  Noise noise = read_table(rivals, counts, totals);
  read_rows(noise, labels, sources, rates);
  require(noise.slots == kSlots, "sources");
  read_evidence(noise, evidence);
  noise.counted = integers<Index>(counted, 1, "rows");
  launch(NoiseStep::kTally, {}, noise);
}

void settle(A rivals, A counts, A totals, A counted) {
  Noise noise = read_table(rivals, counts, totals);
  noise.counted = integers<Index>(counted, 1, "rows");
  require(*noise.counted >= 0 && *noise.counted <= kMaxRows, "rows");
  launch(NoiseStep::kSettle, {}, noise);
}

template <NoiseStep kStep>
void bind_loss(nb::module_& m, const char* name) {
  const auto any = nb::arg();
  const auto optional = nb::arg().none();
  m.def(name, loss_step<kStep>, any, any, any, any, optional, any, any, any, any, optional);
}

}  // namespace
}  // namespace lf

void bind_noise(nb::module_& m) {
  using namespace lf;
  bind_loss<NoiseStep::kForward>(m, "noisy_forward");
  bind_loss<NoiseStep::kBackward>(m, "noisy_backward");
  bind_loss<NoiseStep::kWithGradient>(m, "noisy_with_gradient");
  m.def("noise_look_up", look_up);
  m.def("noise_tally", tally);
  m.def("noise_settle", settle);
}
