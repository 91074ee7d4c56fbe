"""Tests that run under the npudbg plugin, each on a new machine. Any finding fails them. The CPU is the truth."""

import copy
import io
import math
import threading

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch import nn

KEPT = torch.arange(6.0).npu()


def close(one, other, tolerance=1e-5):
    torch.testing.assert_close(one.cpu(), other.cpu(), atol=tolerance, rtol=tolerance)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 16), nn.Linear(16, 4)
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        layer.self_attn.dropout = 0.0  # The fused kernel draws its own numbers, which are not the CPU's.
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1], device=ids.device)
        return self.head(self.encoder(self.embed(ids), mask)[:, -1])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(5, 6, batch_first=True), nn.GRU(6, 4, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0][:, -1]


def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 8, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 4),
    )


MODELS = {
    "mlp": (
        lambda: nn.Sequential(nn.Linear(5, 9), nn.GELU(), nn.Linear(9, 4)),
        lambda: torch.randn(8, 5),
    ),
    "cnn": (cnn, lambda: torch.randn(8, 3, 8, 8)),
    "transformer": (Transformer, lambda: torch.randint(20, (8, 5))),
    "recurrent": (Recurrent, lambda: torch.randn(8, 3, 5)),
}


def trained(name, device, optimiser):
    torch.manual_seed(0)
    build, batch = MODELS[name]
    model = build().to(device)
    optimiser, losses = optimiser(model.parameters()), []
    for _ in range(4):
        loss = F.cross_entropy(model(batch().to(device)), torch.randint(4, (8,)).to(device))
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses), model.state_dict()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("device", ["npu", "npu:1"])
def test_training_equals_the_cpu(name, device):
    def optimiser(parameters):
        if device == "npu":
            return torch.optim.SGD(parameters, 0.1, momentum=0.9)
        return torch.optim.AdamW(parameters, 1e-3, eps=1e-4)

    (losses, state), (true_losses, true_state) = trained(name, device, optimiser), trained(name, "cpu", optimiser)
    close(losses, true_losses)
    for key, value in true_state.items():
        assert state[key].device == torch.device("npu", int(device == "npu:1"))
        close(state[key], value)


CASES = {
    "views": lambda x: (x.t()[1:, ::2] * 2, x.view(-1)[3:9].unfold(0, 2, 2), x.diagonal(), x.expand(2, 4, 6).sum(0)),
    "in place": lambda x: (x[1].mul_(2), x.t()[2].zero_(), x.add_(x[:1].clone()), x.clamp_(-1, 1), x),
    "out": lambda x: (
        torch.add(x, 1, out=x.new_empty(0)),
        *torch.max(x, 1, out=(x.new_empty(4), x.new_empty(4).long())),
    ),
    "indexing": lambda x: (
        x[x > 0],
        x[[0, 2], [1, -1]],
        x[:, torch.tensor([5, 0])],
        x.nonzero(),
        x.gather(1, x.argsort()),
    ),
    "assignment": lambda x: (x.__setitem__(x < 0, 3.0) or x.__setitem__((0, 0), 7) or x,),
    "scalars": lambda x: (
        x.long() % 3,
        x.fmod(0.5),
        2**x,
        x.int() & 1,
        x * torch.tensor(2.0),
        torch.where(x > 0, x, 0),
    ),
    "casts": lambda x: (
        x.half(),
        x.bfloat16().t().float(),
        x.bool(),
        x.to(torch.int8),
        x.view(torch.int32),
    ),
    "complex": lambda x: (torch.view_as_real(torch.polar(x.abs(), x) * torch.fft.fft(x).conj()),),
    "empty": lambda x: (x[:0] + 1, torch.cat([x[:0], x]), x[:0].sum(), x.new_zeros(0, 3).t()),
    "resize": lambda x: (x.resize_(30)[:24], x.new_empty(0).set_(x)[:24]),
    "sorts": lambda x: (*x.sort(), *x.topk(2), x.round().unique(), x.cumsum(0), x.median(), F.one_hot(x.argmax(1), 6)),
    "algebra": lambda x: (torch.linalg.inv(x @ x.t() + torch.eye(4, device=x.device)), torch.einsum("ab,cb", x, x)),
    "refuses zeros": lambda x: (torch.linalg.cholesky(x @ x.t() + 1), 7 // (x.abs().long() + 1)),
    "factories": lambda x: (torch.arange(5, device=x.device), torch.full((2,), 3, device=x.device), torch.ones_like(x)),
    "values": lambda x: (torch.tensor([x[0, 0].item(), bool(x.equal(x)), *x[1].tolist()], device=x.device),),
    "channels last": lambda x: (
        F.interpolate(x.view(1, 2, 3, 4).permute(0, 3, 1, 2), scale_factor=2),
        F.group_norm(x.view(1, 2, 3, 4).permute(0, 3, 1, 2)[:, :2], 1),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operators_equal_the_cpu(name):
    results = []
    for device in ("npu", "cpu"):
        torch.manual_seed(1)
        results.append(CASES[name](torch.randn(4, 6).to(device)))
    for found, truth in zip(*results, strict=True):
        assert found.is_npu
        assert found.stride() == truth.stride()
        close(found, truth)


def test_devices():
    assert torch.npu.is_available()
    assert torch.npu.device_count() == 2
    assert torch.npu.get_device_name() == "Ascend910B3"
    torch.npu.set_device(1)
    made = (
        torch.ones(2).npu(),
        torch.ones(2).to("npu"),
        torch.tensor([1.0, 1], device="npu"),
        torch.ones(2, device="npu"),
    )
    assert {one.device.index for one in made} == {torch.npu.current_device()} == {1}
    close(made[0].to("npu:0") + KEPT[:2], torch.tensor([1.0, 2]))
    with pytest.raises(RuntimeError, match="same device"):
        made[0] + KEPT[:2]
    with pytest.raises(RuntimeError, match="same device"):
        made[0] + torch.ones(2)
    with pytest.raises(RuntimeError, match="--devices"):
        torch.ones(1).to("npu:2")
    assert repr(made[0]) == "tensor([1., 1.], device='npu:1')"


def test_copies_of_models_and_files():
    model, file = nn.Linear(3, 2).npu(), io.BytesIO()
    twin = copy.deepcopy(model)
    twin.weight.data.zero_()
    assert twin.weight.is_npu
    assert model.weight.abs().sum() > 0
    torch.save({"state": model.state_dict(), "row": model.weight.data[1], "none": torch.empty(0).npu()}, file)
    for place in (None, "cpu", "npu:1"):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
        assert loaded["row"].device == torch.device(place or "npu:0")
        close(loaded["row"], model.weight[1].detach())
        close(loaded["state"]["bias"], model.bias.detach())


def test_storage_methods_are_safe():
    x = torch.arange(4.0).npu()
    storage = x.untyped_storage()
    assert storage.new().device == x.device
    assert storage.clone().tolist() == list(torch.arange(4.0).numpy().tobytes())
    storage.resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        x + 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype):
    model, x = nn.Linear(8, 4).npu(), torch.randn(3, 8).npu()
    optimiser, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.npu.amp.GradScaler(init_scale=2.0**18)
    for _ in range(5):
        with torch.autocast("npu", dtype):
            y = model(x)
            loss = F.mse_loss(y, torch.ones_like(y))
        close(y.float(), model(x).detach(), 0.05)
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
    assert (y.dtype, loss.dtype, model.weight.grad.dtype) == (dtype, torch.float32, torch.float32)
    assert (scaler.get_scale() < 2**18) == (dtype == torch.float16)
    assert model.weight.isfinite().all()


def test_pinned_memory_and_loaders():
    data = torch.utils.data.TensorDataset(torch.arange(12.0).view(6, 2))
    total = torch.zeros(2).npu()
    for (batch,) in torch.utils.data.DataLoader(data, batch_size=2, pin_memory=True):
        assert batch.is_pinned()
        total += batch.npu(non_blocking=True).sum(0)
    back, buffer = total.to("cpu", non_blocking=True), torch.ones(2, pin_memory=True)
    buffer.copy_(buffer.npu(non_blocking=True) + total, non_blocking=True)
    torch.npu.synchronize()
    assert back.is_pinned()
    assert back.tolist() == [30, 36]
    assert buffer.tolist() == [31, 37]


def test_streams_events_and_backward_on_a_side_stream():
    model, side = nn.Linear(64, 64).npu(), torch.npu.Stream()
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    for _ in range(3):
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            assert torch.npu.current_stream() == side
            start.record()
            loss = model(torch.ones(4, 64, device="npu")).sum()
            end.record()
        loss.backward()
        close(model.bias.grad, torch.full((64,), 4.0))
        model.zero_grad()
    assert 0 < start.elapsed_time(end) < 1
    assert side.query()


def test_threads_train_side_by_side():
    found = []

    def work():
        x = torch.ones(3, device="npu", requires_grad=True)
        (x * 3).sum().backward()
        found.append(x.grad.tolist())

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [[3, 3, 3]] * 2


def test_seeds():
    draws = []
    for seed in (5, 5, 6):
        torch.npu.manual_seed(seed)
        draws.append(
            torch.rand(3, device="npu") + torch.rand(3, device="npu", generator=torch.Generator("npu").manual_seed(1))
        )
    assert draws[0].equal(draws[1])
    assert not draws[0].equal(draws[2])
    torch.manual_seed(0)


def test_statistics_follow_the_rules_of_the_caching_allocator():
    x = torch.empty(1000, dtype=torch.uint8, device="npu")
    view, y = x[5:], torch.empty(3 << 20, dtype=torch.uint8, device="npu")
    assert torch.npu.memory_allocated() == 1536 + (3 << 20) + 512
    assert torch.npu.memory_reserved() == 22 << 20
    del x, y
    assert torch.npu.memory_allocated() == 1536
    assert torch.npu.max_memory_allocated() > 3 << 20
    torch.npu.empty_cache()
    free, total = torch.npu.mem_get_info()
    assert total - free == torch.npu.memory_stats()["reserved_bytes.all.current"] == 2 << 20
    assert torch.npu.memory_snapshot()[0]["blocks"][0]["requested_size"] == view.untyped_storage().nbytes()


def test_fused_operators_equal_their_formulas():
    def both(fused, plain, *shapes):
        given = [torch.randn(shape, requires_grad=True) for shape in shapes]
        moved = [one.detach().npu().requires_grad_() for one in given]
        found, truth = fused(*moved), plain(*given)
        close(found, truth)
        for result in (found, truth):
            result.sin().sum().backward()
        for one, other in zip(moved, given, strict=True):
            close(one.grad, other.grad)

    both(lambda x, g: torch_npu.npu_rms_norm(x, g, 1e-5)[0], lambda x, g: F.rms_norm(x, (8,), g, 1e-5), (3, 8), 8)
    both(torch_npu.npu_swiglu, lambda x: F.silu(x[:, :4]) * x[:, 4:], (3, 8))
    for layout, mode, shaped in (("BNSD", 0, lambda x: x), ("BSH", 2, lambda x: x.transpose(1, 2).flatten(2))):
        hidden = torch.ones(2048 if mode else 5, 2048 if mode else 5, dtype=torch.bool).triu(1).npu()
        options = {"atten_mask": hidden, "scale": 1 / math.sqrt(4), "sparse_mode": mode}
        both(
            lambda *qkv, a=layout, f=shaped, k=options: torch_npu.npu_fusion_attention(*map(f, qkv), 3, a, **k)[0],
            lambda *qkv, f=shaped: f(F.scaled_dot_product_attention(*qkv, is_causal=True)),
            *[(2, 3, 5, 4)] * 3,
        )


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("torch.nn.DataParallel", lambda: nn.DataParallel(nn.ReLU())),
        ("npu_ffn", lambda: torch_npu.npu_ffn(KEPT)),
        ("torch.npu.npugraph_ex", lambda: torch.npu.npugraph_ex()),
    ],
)
def test_what_is_not_supported_fails_by_name(name, call):
    with pytest.raises(NotImplementedError, match=name):
        call()


def test_moving_a_model_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5), nn.LazyLinear(2))
    weight = model[1].weight = model[0].weight
    model.npu().to("npu:1")(torch.tensor([1], device="npu:1")).sum().backward()
    assert model[0].weight is model[1].weight is weight
    assert weight.grad.device == weight.new_tensor(1).device
    assert model.cpu()[1].weight is weight
    assert weight.is_cpu
    assert weight.grad.is_cpu


def test_an_exception_in_a_backward_hook_can_be_caught():
    x = torch.ones(2, device="npu", requires_grad=True)
    y = x * 2
    y.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward()
    (x * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("Dimension out of range", lambda x: x.softmax(2)),
        ("single memory location", lambda x: x[1:].add_(x[:-1])),
        ("out of memory", lambda x: x.view(-1, 1).expand(6, 1 << 37) + 1),
        ("507035", lambda x: F.embedding(x.long(), x.view(3, 2), max_norm=1.0).sum().item()),
    ],
)
@pytest.mark.npudbg(suppress=["out-of-memory", "out-of-bounds", "uninitialized-read"])
def test_mistakes_raise_as_on_a_card(message, call):
    with pytest.raises((RuntimeError, IndexError), match=message):
        call(torch.arange(6.0).npu())


def test_attention_with_dropout_keeps_no_square_matrix_and_autocast_one_copy_of_a_weight():
    x, layer = torch.randn(1, 1, 512, 4, device="npu", requires_grad=True), nn.Linear(256, 256).npu()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    with torch.autocast("npu", torch.bfloat16):
        kept = [F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), *(layer(layer.bias) for _ in range(8))]
    assert len(kept) == 9
    assert torch.npu.max_memory_allocated() - before < 256 * 256 * 4


@pytest.mark.parametrize("device", ["npu", "npu:1"])
def test_inference_mode(device):
    outside = nn.Linear(4, 4).to(device)
    with torch.inference_mode():
        inside = nn.LSTM(4, 4).to(device)
        y = inside(outside(torch.ones(2, 4).to(device)))[0].add_(1).view(-1)[1:]
        assert y.is_inference()
        assert outside.cpu().to(device).weight.device == y.device
    assert not (y + 1).is_inference()
