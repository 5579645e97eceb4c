#include "array.h"

#include "runtime.h"

namespace nb = nanobind;

namespace lf {
namespace {

// The start of DLPackExchangeAPI, whose layout is fixed for major version 1.
struct ExchangeTable {
  std::uint32_t major, minor;
  const ExchangeTable* older;
  void *allocate, *managed_from_object, *managed_to_object;
  int (*borrow)(void* object, nb::dlpack::dltensor* out);
};

const ExchangeTable* table = nullptr;
PyTypeObject* tensor_type = nullptr;

}  // namespace

void connect_to_torch() {
  nb::object type = nb::module_::import_("torch").attr("Tensor");
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    table = static_cast<ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }
  while (table && table->major != 1) table = table->older;
  if (!table || !table->borrow) {
    throw nb::import_error(
        "torch has no DLPack exchange table of version 1; it needs to be 2.11 or later");
  }
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  share_threads_with(reinterpret_cast<const void*>(table->borrow));
}

bool Array::borrow(nb::handle object) noexcept {
  if (object.is_none()) return true;
  if (!PyObject_TypeCheck(object.ptr(), tensor_type)) return false;
  if (table->borrow(object.ptr(), &tensor_) != 0) {
    PyErr_Clear();
    return false;
  }
  return valid_ = tensor_.device.device_type == nb::device::cpu::value;
}

}  // namespace lf
