// scaled_dot_product_attention. Like the fused CUDA kernels, the CPU's flash kernel keeps no matrix of scores, so it
// needs about as much memory as they do. Calls that it cannot take, such as those with dropout, do keep one.
#include <cmath>

#include "kernels.h"

namespace {

// The kernels add the mask to the scores.
std::optional<at::Tensor> additive_mask(const std::optional<at::Tensor>& mask, const at::Tensor& query) {
  if (!mask || !mask->defined()) {
    return std::nullopt;
  }
  if (mask->scalar_type() != at::kBool) {
    return mask;
  }
  return at::zeros(mask->sizes(), query.options()).masked_fill(mask->logical_not(), -INFINITY);
}

at::Tensor with_dense_rows(const at::Tensor& tensor) { return tensor.stride(3) == 1 ? tensor : tensor.contiguous(); }

}  // namespace

at::Tensor sim::attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const std::optional<at::Tensor>& given_mask, double dropout, bool causal,
                          std::optional<double> scale, bool grouped) {
  auto mask = additive_mask(given_mask, query);
  bool odd_shapes = query.dim() != 4 || query.size(3) != value.size(3);
  bool odd_mask = mask && (mask->requires_grad() || mask->dim() == 3);
  if (dropout > 0 || odd_shapes || odd_mask) {
    return std::get<0>(
        at::_scaled_dot_product_attention_math(query, key, value, mask, dropout, causal, {}, scale, grouped));
  }
  return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(with_dense_rows(query), with_dense_rows(key),
                                                                     with_dense_rows(value), 0, causal, mask, scale));
}
