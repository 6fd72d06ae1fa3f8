// Lets CPU kernels work on CUDA tensors, whose memory is the host's anyway.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/ivalue.h>
#include <c10/core/CPUAllocator.h>

namespace sim {

// A CPU tensor over the same memory. Like a kernel's argument, it keeps nothing alive. If a kernel grows it, it moves
// to memory of its own.
inline at::Tensor host_alias(const at::Tensor& tensor) {
  auto& storage = tensor.storage();
  c10::DataPtr borrowed(const_cast<void*>(storage.data()), at::kCPU);
  c10::Storage same({}, storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), /*resizable=*/true);
  c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(same), keys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// A copy of an operator's argument or result, with `change` applied to each defined tensor in it.
template <class Change>
c10::IValue map_tensors(const c10::IValue& value, Change change) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) {
    return value;
  }
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) {
    list.set(i, map_tensors(list.get(i), change));
  }
  return list;
}

template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit visit) {
  map_tensors(value, [&](const at::Tensor& tensor) {
    visit(tensor);
    return tensor;
  });
}

// While one exists, this thread's calls skip autograd, autocast and Python modes, as the inside of a kernel does.
struct PlainDispatch : c10::impl::ForceDispatchKeyGuard {
  PlainDispatch()
      : ForceDispatchKeyGuard(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                              c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset) {}
};

}  // namespace sim
