// A borrowed view of a torch tensor, read through DLPack's C exchange table. That takes a tenth of
// the time of a DLPack capsule, which matters at a dozen tensors a call.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "call.h"

namespace lf {

class Array {
 public:
  Array() = default;  // None

  // False unless `object` is None or a dense CPU tensor.
  bool borrow(nanobind::handle object) noexcept;

  bool is_valid() const { return valid_; }
  int ndim() const { return tensor_.ndim; }
  Index shape(int i) const { return tensor_.shape[i]; }
  Index stride(int i) const { return tensor_.strides[i]; }
  nanobind::dlpack::dtype dtype() const { return tensor_.dtype; }
  void* data() const {
    return tensor_.data ? static_cast<char*>(tensor_.data) + tensor_.byte_offset : nullptr;
  }
  Index size() const {
    Index count = 1;
    for (int i = 0; i < ndim(); ++i) count *= shape(i);
    return count;
  }

 private:
  nanobind::dlpack::dltensor tensor_;
  bool valid_ = false;
};

// Looks up torch.Tensor, its table and its threads. Call it once, when the module is imported.
void connect_to_torch();

}  // namespace lf

template <>
struct nanobind::detail::type_caster<lf::Array> {
  NB_TYPE_CASTER(lf::Array, const_name("torch.Tensor"))

  template <class Flags>
  bool from_python(handle object, Flags, cleanup_list*) noexcept {
    return value.borrow(object);
  }
};
