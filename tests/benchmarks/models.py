"""The models and data that are timed. The data is random, in the shape of the real sets."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, TensorDataset


def mlp(width=500):
    """The paper's MLP for MNIST, with two hidden layers of this width."""
    layers = [
        nn.Linear(784, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, 10),
    ]
    return nn.Sequential(nn.Flatten(), *layers)


def cnn(dropout=0.0):
    """The paper's CNN for MNIST, with dropout before its linear layers if asked."""
    drop = [nn.Dropout(dropout)] if dropout else []
    first = [nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(
        *first,
        *second,
        nn.Flatten(),
        *drop,
        nn.Linear(3136, 128),
        nn.ReLU(),
        *drop,
        nn.Linear(128, 10),
    )


class Transformer(nn.Module):
    """A two-layer encoder with dropout, which classifies `texts`."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(5000, 128)
        self.places = nn.Parameter(0.02 * torch.randn(1, 32, 128))
        layer = nn.TransformerEncoderLayer(128, 4, 256, dropout=0.1, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(128, 10)

    def forward(self, x):
        """Logits (batch, 10), from tokens (batch, 32)."""
        return self.head(self.encoder(self.tokens(x) + self.places).mean(1))


class Residual(nn.Module):
    """A residual block from ``before`` to ``after`` channels. Doubling them halves the image."""

    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            *normed(before, after, 3, stride), nn.ReLU(), *normed(after, after, 3, 1)
        )
        self.skip = (
            nn.Identity() if stride == 1 else nn.Sequential(*normed(before, after, 1, stride))
        )

    def forward(self, x):
        """The block's output, from images (batch, before, height, width)."""
        return F.relu(self.body(x) + self.skip(x))


def normed(before, after, size, stride):
    """A convolution and its BatchNorm."""
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)


def resnet():
    """A small ResNet with BatchNorm, for images of CIFAR-10's shape."""
    blocks = [Residual(16, 16), Residual(16, 32), Residual(32, 64)]
    return nn.Sequential(
        *normed(3, 16, 3, 1),
        nn.ReLU(),
        *blocks,
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


def images(count, shape=(1, 28, 28)):
    """Random images of this shape, with labels out of 10."""
    return TensorDataset(torch.rand(count, *shape), torch.randint(10, (count,)))


def texts(count):
    """Random texts of 32 tokens, with labels out of 10."""
    return TensorDataset(torch.randint(5000, (count, 32)), torch.randint(10, (count,)))


class Shifted(Dataset):
    """`images` that are moved by up to two pixels each way at every fetch."""

    def __init__(self, count):
        self.data = images(count)

    def __len__(self):
        """The number of images."""
        return len(self.data)

    def __getitem__(self, index):
        """A randomly moved image, and its label."""
        image, label = self.data[index]
        top, left = torch.randint(5, (2,)).tolist()
        return F.pad(image, (2, 2, 2, 2))[:, top : top + 28, left : left + 28], label


class VisionTransformer(nn.Module):
    """A two-layer encoder on 49 patches and a class token."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(1, 96, 4, 4)
        self.dropout = nn.Dropout(0.1)
        self.token = nn.Parameter(torch.zeros(1, 1, 96))
        self.places = nn.Parameter(0.02 * torch.randn(1, 50, 96))
        layer = nn.TransformerEncoderLayer(
            96, 3, 192, 0.1, "gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(96), enable_nested_tensor=False)
        self.head = nn.Linear(96, 10)

    def forward(self, x):
        """Logits (batch, 10), from images (batch, 1, 28, 28)."""
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).mT], 1)
        return self.head(self.encoder(self.dropout(tokens + self.places))[:, 0])


def bert():
    """A two-layer BERT classifier from Hugging Face, with random weights."""
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {
        "hidden_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 512,
    }
    return BertForSequenceClassification(
        BertConfig(vocab_size=5000, max_position_embeddings=64, num_labels=10, **sizes)
    )


def gpt2(vocabulary=2000, positions=64):
    """A two-layer GPT-2 from Hugging Face, with random weights."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": positions}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=vocabulary, bos_token_id=1, eos_token_id=1, use_cache=False, **sizes)
    )


def sentences(count, shortest=8, longest=48):
    """Random token sequences of varied lengths, with labels. Token 0 is kept for the padding."""
    return [
        (torch.randint(1, 2000, (n,)), n % 10)
        for n in torch.randint(shortest, longest + 1, (count,)).tolist()
    ]


def pad(examples):
    """Collate `sentences` into tokens (batch, longest) and labels (batch,)."""
    tokens, labels = zip(*examples, strict=True)
    return pad_sequence(list(tokens), batch_first=True), torch.tensor(labels)
