"""The programs behind `format_1_additions`. Pickles name these classes, so never change them."""

import jax.numpy as jnp
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import jaxattn
import torch_bridge

ADAPTIVE = {
    "clipping": "adaptive",
    "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.2,
    "max_clipbound": 10.0,
    "min_clipbound": 0.01,
    "unclipped_num_std": 2.0,
}
IDS = torch.arange(40)
FEATURES = torch.sin(IDS[:, None] * torch.arange(1.0, 7))


def filled(model):
    """Sets the weights without a random generator, whose numbers a new torch may change."""
    for number, p in enumerate(model.parameters()):
        p.data = 0.3 * torch.sin(number + torch.arange(p.numel()) ** 2 % 97).view(p.shape)
    return model


def classify(model, batch):
    return F.cross_entropy(model(batch[1]), batch[0] % 3)


class Mechanisms:
    """A private run of groups under BandMF and adaptive clipping, with four batches an epoch."""

    def __init__(self, **secret):
        model = filled(nn.Linear(6, 3))
        self.engine = torch_bridge.dp.PrivacyEngine(accountant="rdp", **secret or {"seed": 7})
        self.model, self.optimizer, self.loader = self.engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=1, momentum=0.5),
            data_loader=torch.utils.data.DataLoader(list(zip(IDS, FEATURES, strict=True)), 10),
            noise_multiplier=1.0,
            max_grad_norm=0.5,
            noise=torch_bridge.dp.BandMF(3, coefficients=(1, 0.5, 0.375)),
            group_by=(IDS // 2).tolist(),
            **ADAPTIVE,
        )

    def train(self, steps):
        """Returns each step's examples, and the bound and the weights after it."""
        record = []
        while True:
            for batch in self.loader:
                self.optimizer.zero_grad()
                self.optimizer.backward(classify, batch)
                self.optimizer.step()
                weights = self.model.weight.flatten().tolist()
                record.append([batch[0].tolist(), [self.optimizer.max_grad_norm, *weights]])
                if len(record) == steps:
                    return record


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = filled(nn.Linear(6, 3))

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.layer(F.dropout(x, 0.2, self.training)), labels)}


def privacy_arguments():
    noise = torch_bridge.dp.BandMF(2, coefficients=(1, 0.5))
    return torch_bridge.dp.PrivacyArguments(
        max_grad_norm=0.5,
        target_delta=1e-3,
        noise_multiplier=1.0,
        seed=7,
        accountant="rdp",
        noise=noise,
    )


def trainer(folder):
    """Takes seven steps, and saves after every third."""
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=5,
        gradient_accumulation_steps=2,
        max_steps=7,
        learning_rate=0.1,
        save_steps=3,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"x": x, "labels": int(i % 3)} for i, x in zip(IDS, FEATURES, strict=True)]
    return torch_bridge.dp.PrivateTrainer(
        Classifier(), arguments, train_dataset=rows, privacy=privacy_arguments()
    )


def embedder():
    """Has a parameter of each form: looked-up rows, a dense gradient and factors."""
    return filled(nn.Sequential(nn.Embedding(7, 24), nn.LayerNorm(24), nn.Linear(24, 20)))


def embedding_loss(model, tokens):
    return model(tokens).sin().sum()


TOKENS = (IDS[:6] ** 2 % 7).view(3, 2)


def torch_projection():
    return torch_bridge.factored_grads(embedding_loss, embedder(), TOKENS).project(8, seed=3)


def jax_factored_grads():
    def loss(params, tokens):
        return jnp.sin(params["0.weight"][tokens] @ params["2.weight"].T).sum()

    params = {name: jnp.asarray(p.detach().numpy()) for name, p in embedder().named_parameters()}
    return jaxattn.factored_grads(loss, params, jnp.asarray(TOKENS.numpy()))


def jax_projection():
    return jax_factored_grads().project(8, seed=3)


def results():
    """What the public functions return, which users pickle with their experiments."""
    model = embedder()
    return {
        "sum": torch_bridge.clipped_grad_sum(embedding_loss, model, TOKENS, max_grad_norm=1.0),
        "verification": torch_bridge.verify(embedding_loss, model, TOKENS),
        "privacy": privacy_arguments(),
    }
