"""Programs in which Inf or NaN is a mistake, and twins in which it is not. twins.py runs them.

A comment `# begins` marks the line that the finding must name first, and `# forward` its forward line.
"""

import math

import torch
import torch_npu  # noqa: F401
from torch import nn
from torch.nn import functional

SATURATING = {"chip": "910A"}


def npu(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).npu()


def weights(*values):
    return nn.Parameter(npu(*values))


def step(parameter, loss):
    loss.backward()
    torch.optim.SGD([parameter], lr=0.1).step()


def log_of_zero_in_a_loss():
    weight = weights(0.0, 1.0)
    loss = -torch.log(weight).sum()  # begins
    loss.item()


def log_with_an_epsilon():
    weight = weights(0.0, 1.0)
    step(weight, -torch.log(weight + 1e-6).sum())


def entropy_of_a_certain_outcome():
    chances = npu(0.0, 1.0)
    logarithms = chances.log()  # begins
    (chances * logarithms).sum().item()


def entropy_that_selects():
    chances = npu(0.0, 1.0)
    torch.where(chances > 0, chances * chances.log(), 0).sum().item()


def division_by_zero_that_becomes_nan_unseen():
    ratio = npu(1.0, 2.0) / npu(0.0, 1.0)  # begins
    ratio - ratio.mean()


def division_that_is_cleaned():
    ratio = npu(1.0, 0.0, 2.0) / npu(0.0, 0.0, 1.0)
    torch.nan_to_num(ratio, posinf=0).cpu()


def division_that_is_cleaned_in_place():
    degrees = npu(0.0, 4.0).pow(-0.5)
    degrees[degrees == math.inf] = 0
    degrees.cpu()
    scale = npu(0.0, 4.0).rsqrt_()
    scale.masked_fill_(scale.isinf(), 0).cpu()


def division_that_is_clamped():
    (1 / npu(0.0, 4.0)).clamp(max=10).cpu()
    npu(0.0, 4.0).log().clamp_(min=-100).cpu()


def root_that_selects():
    values = npu(-1.0, 4.0)
    torch.where(values > 0, values.sqrt(), values).cpu()


def root_that_selects_but_has_a_gradient():
    weight = weights(-1.0, 4.0)
    roots = weight.sqrt()  # begins
    step(weight, torch.where(weight > 0, roots, weight).sum())


def distance_of_zero():
    weight = weights(1.0, 2.0)
    distance = (weight - npu(1.0, 2.0)).pow(2).sum().sqrt()  # forward
    step(weight, distance)


def norm_of_zero():
    weight = weights(1.0, 2.0)
    step(weight, (weight - npu(1.0, 2.0)).norm())
    step(weight, functional.normalize(weight * 0, dim=0).sum())


def mean_of_nothing():
    values = npu(1.0, 2.0)
    chosen = values > 5
    mean = (values * chosen).sum() / chosen.sum()  # begins
    mean.item()


def only_ignored_labels():
    labels = torch.full((2,), -100).npu()
    functional.cross_entropy(torch.randn(2, 4).npu(), labels).item()  # begins


def model_that_returns_inf():
    class Inverse(nn.Module):
        def forward(self, values):
            return {"inverse": 1 / values}  # begins

    Inverse()(npu(0.0, 1.0))


def model_that_returns_masked_logits():
    class Masking(nn.Module):
        def forward(self, logits):
            return logits.masked_fill(logits < 1, -math.inf).log_softmax(0)

    Masking()(npu(0.0, 1.0)).cpu()


def nan_in_the_data():
    layer = nn.Linear(2, 2).npu()
    layer(npu(math.nan, 1.0))  # begins


def nan_in_the_data_that_is_cleaned():
    data = npu(math.nan, 1.0)
    data.cpu()
    data.clone().nansum().item()
    nn.Linear(2, 2).npu()(data.nan_to_num()).cpu()
    data[~data.isnan()].sum().item()


def inf_as_the_start_of_a_minimum():
    best = torch.full((2,), math.inf, device="npu")
    best.cpu()
    torch.minimum(best, npu(1.0, 2.0)).cpu()
    distances = torch.cdist(torch.randn(3, 2).npu(), torch.randn(3, 2).npu())
    distances.fill_diagonal_(math.inf).min(1).values.cpu()
    npu(1.0, 2.0).norm(math.inf).item()


def inf_as_the_distance_to_an_unreached_node():
    distances = torch.full((3,), math.inf, device="npu")
    distances[0] = 0
    torch.minimum(distances, distances.roll(1) + 1).cpu()


def inf_as_a_factor_of_zero():
    penalty = torch.full((2,), math.inf, device="npu")  # begins
    (penalty * npu(0.0, 1.0)).cpu()


def adam_whose_epsilon_is_zero_in_float16():
    weight = nn.Parameter(npu(0.0, 1.0, dtype=torch.float16))
    weight.square().sum().backward()
    torch.optim.Adam([weight]).step()  # begins


def infinite_gradient_in_a_step_by_hand():
    weight = weights(0.0, 1.0)
    weight.sqrt().sum().backward()  # forward
    weight.data -= 0.1 * weight.grad


def gradient_that_is_cleaned():
    weight = weights(0.0, 1.0)
    weight.sqrt().sum().backward()
    weight.grad.nan_to_num_(0, 0, 0)
    torch.optim.SGD([weight], lr=0.1).step()


def attention(mask, dtype=torch.float32):
    scores = torch.randn(4, 4).to(dtype).npu().requires_grad_()
    attended = (scores + mask.to(dtype).npu()).softmax(-1)
    attended.square().sum().backward()
    return attended.cpu(), scores.grad.cpu()


def causal_masks():
    attention(torch.full((4, 4), -math.inf).triu(1))
    lowest = torch.full((4, 4), torch.finfo(torch.float16).min).triu(1).half().npu()
    attention(lowest + lowest, torch.float16)
    attention(torch.ones(4, 4).npu().tril().log())


def row_that_is_all_masked():
    scores = torch.randn(2, 2).npu().masked_fill(npu(1, 0, dtype=torch.bool)[:, None], -math.inf)
    scores.softmax(-1).cpu()  # begins


def row_that_is_all_masked_and_then_zeroed():
    hidden = npu(1, 0, dtype=torch.bool)[:, None]
    torch.randn(2, 2).npu().masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0).cpu()


def sampling():
    logits = torch.randn(2, 16).npu()
    logits[logits < logits.topk(4).values[:, -1:]] = -math.inf
    torch.multinomial((logits / 0.7).softmax(-1), 1).cpu()
    logits.log_softmax(-1).cpu()
    logits.logsumexp(-1).cpu()
    torch.distributions.Categorical(logits=logits).entropy().cpu()


def half_overflow():
    values = npu(300.0, 1.0, dtype=torch.float16)
    values * values  # begins


def half_overflow_in_place():
    values = npu(300.0, 1.0, dtype=torch.float16)
    values.mul_(300)  # begins


def cache_from_empty():
    poisoned = torch.full((8, 4), math.nan, device="npu")
    del poisoned
    cache = torch.empty(8, 4, device="npu")
    rows = npu(1, 2, dtype=torch.int64)
    cache[rows] = torch.ones(2, 4).npu()
    cache.index_copy_(0, rows + 2, torch.ones(2, 4).npu())
    cache.index_add_(0, rows, torch.ones(2, 4).npu())
    cache[5:7, :2] = 1
    cache[rows].sum().item()
    cache[1:5].cpu()


def overflow_into_a_cache_from_empty():
    cache = torch.empty(8, 4, device="npu", dtype=torch.float16)
    rows = npu(1, 1, dtype=torch.int64)
    cache[rows] = 0
    cache.index_add_(0, rows, torch.full((2, 4), 60000.0).half().npu())  # begins


def memory_that_held_a_selected_nan():
    values = npu(-1.0, 4.0)
    torch.where(values > 0, values.sqrt(), values).cpu()
    for _ in range(4):
        nn.Identity()(npu(1.0, 2.0)).cpu()


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(32, 16, padding_idx=0)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation="gelu")
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(16, 32)

    def forward(self, tokens):
        causal = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], device="npu")
        padding = torch.zeros(tokens.shape, device="npu").masked_fill(tokens == 0, -math.inf)
        return self.head(self.encoder(self.embedding(tokens), causal, padding))


def train(scaler=None, loss_factor=1.0, dtype=None):
    model = Transformer().npu()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    tokens = torch.randint(1, 32, (4, 9))
    tokens[0, 5:] = 0
    tokens = tokens.npu()
    for _ in range(5):
        optimizer.zero_grad()
        with torch.autocast("npu", dtype, enabled=dtype is not None):
            logits = model(tokens[:, :-1])
            loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)  # forward
        if scaler:
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
            scaler.step(optimizer)
            scaler.update()
        else:
            (loss * loss_factor).backward()
            optimizer.step()
        loss.item()
    model.eval()(tokens).cpu()


def training_with_a_scaler():
    scaler = torch.amp.GradScaler("npu", init_scale=2.0**24, backoff_factor=2.0**-4)
    train(scaler, dtype=torch.float16)
    return scaler.get_scale()


def training_with_a_scaler_that_backs_off():
    assert training_with_a_scaler() < 2.0**24


def scaler_that_the_optimizer_bypasses():
    weight = weights(1.0, 2.0)
    scaler = torch.amp.GradScaler("npu", init_scale=2.0**24)
    narrow = weight.half().float()  # forward
    step(weight, scaler.scale(narrow.sum()))


def scaler_with_a_forward_overflow():
    weight = weights(300.0)
    scaler = torch.amp.GradScaler("npu")
    scaler.scale(weight.sum()).backward()
    scaler.scale(weight.half().square().sum()).backward()  # begins


def inf_weight():
    layer = nn.Linear(2, 2)
    layer.weight.data[0, 0] = 1e5
    layer.half().npu()(npu(1.0, 1.0, dtype=torch.float16)).cpu()  # begins


FOUND = [
    log_of_zero_in_a_loss,
    entropy_of_a_certain_outcome,
    division_by_zero_that_becomes_nan_unseen,
    root_that_selects_but_has_a_gradient,
    distance_of_zero,
    mean_of_nothing,
    only_ignored_labels,
    model_that_returns_inf,
    nan_in_the_data,
    row_that_is_all_masked,
    half_overflow,
    half_overflow_in_place,
    overflow_into_a_cache_from_empty,
    scaler_that_the_optimizer_bypasses,
    scaler_with_a_forward_overflow,
    inf_weight,
    inf_as_a_factor_of_zero,
    infinite_gradient_in_a_step_by_hand,
    adam_whose_epsilon_is_zero_in_float16,
]
QUIET = [
    log_with_an_epsilon,
    entropy_that_selects,
    division_that_is_cleaned,
    division_that_is_cleaned_in_place,
    division_that_is_clamped,
    root_that_selects,
    norm_of_zero,
    model_that_returns_masked_logits,
    nan_in_the_data_that_is_cleaned,
    inf_as_the_start_of_a_minimum,
    inf_as_the_distance_to_an_unreached_node,
    gradient_that_is_cleaned,
    causal_masks,
    row_that_is_all_masked_and_then_zeroed,
    sampling,
    cache_from_empty,
    memory_that_held_a_selected_nan,
    train,
    training_with_a_scaler_that_backs_off,
]
FOUND_WHEN_SATURATING = [half_overflow, inf_weight, log_of_zero_in_a_loss, nan_in_the_data]
QUIET_WHEN_SATURATING = [
    log_with_an_epsilon,
    model_that_returns_masked_logits,
    cache_from_empty,
    train,
    training_with_a_scaler,
]

CASES = {
    **{f"{case.__name__}: warning overflow": case for case in FOUND},
    **{f"{case.__name__}: ": case for case in QUIET},
    **{f"{case.__name__}, saturating: warning overflow": (case, SATURATING) for case in FOUND_WHEN_SATURATING},
    **{f"{case.__name__}, saturating: ": (case, SATURATING) for case in QUIET_WHEN_SATURATING},
    "training in bfloat16: ": lambda: train(dtype=torch.bfloat16),
    "training with a fixed scale that is too large: warning overflow": lambda: train(None, 2.0**24, torch.float16),
}
