"""Cross-entropies as libraries of GPU kernels make them: an `autograd.Function` with its own gradient."""

import torch


def _loss_and_gradient(logits, labels, count):
    counted = (labels != -100).unsqueeze(1)
    wanted, logs = labels.clamp(min=0).unsqueeze(1), logits.log_softmax(1)
    loss = -(logs.gather(1, wanted) * counted).sum() / count
    return loss, logs.exp_().scatter_add_(1, wanted, -counted.to(logs.dtype)).mul_(counted / count)


class Whole(torch.autograd.Function):
    @staticmethod
    def forward(context, logits, labels):
        loss, gradient = _loss_and_gradient(logits, labels, (labels != -100).sum())
        context.save_for_backward(gradient)
        return loss

    @staticmethod
    def backward(context, scale):
        return context.saved_tensors[0] * scale, None


class Fused(torch.autograd.Function):
    """With the head, so that the logits never exist at once."""

    @staticmethod
    def forward(context, hidden, weight, labels):
        count, total, of_hidden, of_weight = (labels != -100).sum(), 0, [], torch.zeros_like(weight)
        for rows, wanted in zip(hidden.split(64), labels.split(64)):
            loss, gradient = _loss_and_gradient(rows @ weight.T, wanted, count)
            total += loss
            of_hidden.append(gradient @ weight)
            of_weight += gradient.T @ rows
        context.save_for_backward(torch.cat(of_hidden), of_weight)
        return total

    @staticmethod
    def backward(context, scale):
        return *(gradient * scale for gradient in context.saved_tensors), None
