"""Public models, fetched by name: Xenova/all-MiniLM-L6-v2, timm/resnet18.a1_in1k and facebook/detr-resnet-50."""

import re

import numpy as np
from huggingface_hub import hf_hub_download
from onnx_models import Net
from safetensors.numpy import load_file, save_file


def minilm(_):
    ids = np.random.default_rng(0).integers(1000, 20000, (1, 128))
    feeds = {"input_ids": ids, "attention_mask": (np.arange(128) < 100)[None] * 1, "token_type_ids": ids * 0}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds


def resnet18(folder):
    """Its weights, exported node by node."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    net = Net(image=("float32", ("batch", 3, 224, 224)))

    def unit(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = net.Conv(x, kernel, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4, name=conv)
        statistics = (weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var"))
        return net.BatchNormalization(x, *statistics, name=norm)

    x = net.MaxPool(net.Relu(unit("image", "conv1", "bn1", 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{index}" for layer in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = unit(net.Relu(unit(x, f"{block}.conv1", f"{block}.bn1", stride)), f"{block}.conv2", f"{block}.bn2")
        x = net.Relu(net.Add(y, unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride > 1 else x))
    logits = net.Gemm(net.Flatten(net.GlobalAveragePool(x)), weights["fc.weight"], weights["fc.bias"], transB=1)
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224)).astype(np.float32)
    return net.save(folder / "resnet18.onnx", logits), {"image": image}


def _for_own_resnet(name):
    """Rename a weight of timm's ResNet for that of transformers, so that timm is not needed."""
    parts = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    name = re.sub(r"model\.(conv|bn)1", lambda found: f"model.embedder.embedder.{parts[found[1]]}", name)
    name = re.sub(r"model\.layer(\d)", lambda found: f"model.encoder.stages.{int(found[1]) - 1}.layers", name)
    name = re.sub(r"\.(conv|bn)(\d)", lambda found: f".layer.{int(found[2]) - 1}.{parts[found[1]]}", name)
    return re.sub(r"downsample\.(\d)", lambda found: f"shortcut.{parts[found[1]]}", name)


def detr(folder, height, width):
    """Export DETR for pictures of one size, and return the file."""
    import torch
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    weights = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    save_file({_for_own_resnet(name): array for name, array in weights.items()}, folder / "model.safetensors")
    DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91).save_pretrained(folder)

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.detr = DetrForObjectDetection.from_pretrained(folder, attn_implementation="eager")

        def forward(self, image):
            found = self.detr(image)
            return found.logits, found.pred_boxes

    path = folder / "detr.onnx"
    names = {"input_names": ["image"], "output_names": ["logits", "boxes"]}
    torch.onnx.export(Detector().eval(), (torch.zeros(1, 3, height, width),), path, dynamo=False, **names)
    return path


def shapes_option(feeds):
    return "--input_shape=" + ";".join(f"{name}:{','.join(map(str, value.shape))}" for name, value in feeds.items())
