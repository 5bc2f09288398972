"""Real networks with random weights, conditioned so that a wrong layer shows in the output."""

import torch
from torch import nn

CONVOLUTIONAL = ("resnet18", "mobilenet_v2", "mobilenet_v3_small", "squeezenet1_1", "googlenet", "densenet121")
OTHER_CLASSIFIERS = (
    "alexnet", "convnext_tiny", "efficientnet_b0", "efficientnet_v2_s", "inception_v3", "maxvit_t", "mnasnet0_5",
    "regnet_x_400mf", "regnet_y_400mf", "resnet50", "resnext50_32x4d", "shufflenet_v2_x1_0", "swin_t", "swin_v2_t",
    "vgg11", "vit_b_32", "wide_resnet50_2",
)  # fmt: skip
VIDEO = ("r3d_18", "s3d")
SEGMENTATION = ("deeplabv3_mobilenet_v3_large", "lraspp_mobilenet_v3_large")
PRETRAINED = ("google/vit-base-patch16-224", "sentence-transformers/all-MiniLM-L6-v2")


def condition(model, *inputs):
    """Give an untrained model activations that neither vanish nor explode, and put it in evaluation mode.

    Each layer with weights is rescaled to give unit variance on the inputs, and each batch norm gets the statistics
    that reach it.
    """

    def rescale(layer, arguments, output):
        spread = output.square().mean().sqrt().clamp_min(1e-12)
        for parameter in layer.parameters(recurse=False):
            parameter /= spread
        return output / spread

    def measure(norm, arguments):
        channels = arguments[0].transpose(0, 1).flatten(1)
        power = channels.square().mean(1)
        # Exact centring would make a deep network amplify rounding errors.
        norm.running_mean.copy_(channels.mean(1) / 10)
        norm.running_var.copy_(power + power.mean())

    hooks = []
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.2)
            elif parameter.min() == parameter.max():
                parameter.uniform_(0.5, 1) if parameter.squeeze().ndim == 1 else parameter.normal_(0, 0.02)
        for layer in model.eval().modules():
            if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
                hooks.append(layer.register_forward_hook(rescale))
            elif isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.track_running_stats:
                hooks.append(layer.register_forward_pre_hook(measure))
        model(*inputs)
    for hook in hooks:
        hook.remove()
    return model


def audio_network():
    """Keyword spotting on a raw waveform."""

    def block(inputs, outputs, kernel, stride=1):
        return [nn.Conv1d(inputs, outputs, kernel, stride), nn.BatchNorm1d(outputs), nn.ReLU(), nn.MaxPool1d(4)]

    blocks = [*block(1, 32, 80, 16), *block(32, 32, 3), *block(32, 64, 3), *block(64, 64, 3)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 35), nn.LogSoftmax(1))


class SentenceEncoder(nn.Module):
    """The mean of a text encoder's token vectors, padding left out."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1).to(tokens.dtype)
        return (tokens * mask).sum(1) / mask.sum(1).clamp(min=1e-9)


def _pretrained(name, batch, size):
    import transformers

    if name == "google/vit-base-patch16-224":
        return transformers.AutoModelForImageClassification.from_pretrained(name), (torch.randn(batch, 3, 224, 224),)
    length = size or 64
    mask = (torch.arange(length) < length - 3).long().repeat(batch, 1)
    tokens = torch.randint(1000, 20000, (batch, length))
    return SentenceEncoder(transformers.AutoModel.from_pretrained(name)), (tokens, mask)


def _untrained(name, size):
    """The model, and the shape of one sample."""
    if name == "audio":
        return audio_network(), (1, size or 16000)
    if name.startswith("timm:"):
        import timm

        model = timm.create_model(name.removeprefix("timm:"))
        return model, (3, size, size) if size else model.pretrained_cfg["input_size"]
    import torchvision

    options = {"weights_backbone": None} if name in SEGMENTATION else {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": False}
    size = size or {"inception_v3": 299, "r3d_18": 112}.get(name, 224)
    return torchvision.models.get_model(name, **options), (3, 16, size, size) if name in VIDEO else (3, size, size)


def network(name, batch=1, size=None):
    """A model and its inputs. `name` is torchvision's, `timm:NAME`, `audio` or one of `PRETRAINED`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if name in PRETRAINED:
            model, inputs = _pretrained(name, batch, size)
            return model.eval(), inputs
        model, shape = _untrained(name, size)
        samples = torch.randn(max(batch, 2), *shape)
        return condition(model, samples), (samples[:batch].clone(),)
