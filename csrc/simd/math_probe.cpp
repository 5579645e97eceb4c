// Applies one function of math.h to an array in place, for the tests.
#include "simd/convert.h"
#include "simd/math.h"

namespace lf::LF_TARGET {

bool run_math(const char* name, const Matrix& values) {
  const struct {
    const char* name;
    Vec (*apply)(Vec);
  } functions[] = {
      {"exp", [](Vec x) { return exp(x); }},
      {"decay",
       [](Vec x) {
         Real z[kLanes];
         store(z, x);
         Decay(0).each(z, kLanes, [&x](Index, Vec e) { x = e; });
         return x;
       }},
      {"expm1", [](Vec x) { return expm1(x); }},
      {"log", [](Vec x) { return log(x); }},
      {"log1p", [](Vec x) { return log1p(x); }},
      {"tanh", [](Vec x) { return tanh(x); }},
      {"softplus", [](Vec x) { return activate(x).softplus; }},
      {"sigmoid", [](Vec x) { return activate(x).sigmoid; }},
  };
  for (const auto& function : functions) {
    if (__builtin_strcmp(name, function.name) != 0) continue;
    for (Index i = 0; i < values.cols; i += kLanes) {
      Real lanes[kLanes] = {};
      const Index n = least(kLanes, values.cols - i);
      load_span(values, 0, i, n, 1, lanes);
      store(lanes, function.apply(load(lanes)));
      store_span(values, 0, i, n, lanes);
    }
    return true;
  }
  return false;
}

}  // namespace lf::LF_TARGET
