// The kernels that cudasim_install puts in the place of torch's CUDA kernels.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

namespace sim {

// fallback.cpp
void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack);

// attention.cpp
at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& given_mask, double dropout, bool causal,
                     std::optional<double> scale, bool grouped);

}  // namespace sim
