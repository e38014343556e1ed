"""An agent's memory, in the manner of SimpleMem: only the embedding is quantized; text and metadata stay exact."""

import itertools
from dataclasses import dataclass

import torch
from transformers import AutoModel, AutoTokenizer

from tq_hf import VectorIndex

name = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, embedder = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)


@torch.no_grad()
def embed(texts: list[str]) -> torch.Tensor:
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    sums = (embedder(**batch).last_hidden_state * batch.attention_mask.unsqueeze(2)).sum(1)
    return torch.nn.functional.normalize(sums, dim=1)


@dataclass(frozen=True)
class Memory:
    text: str
    metadata: dict[str, str]


class MemoryStore:
    def __init__(self) -> None:
        self.index = VectorIndex(embedder.config.hidden_size, bits=4)
        self.memories: dict[int, Memory] = {}
        self.ids = itertools.count()

    def remember(self, memories: list[Memory], embeddings: torch.Tensor) -> None:
        ids = [next(self.ids) for _ in memories]
        self.index.add(embeddings, ids)
        self.memories.update(zip(ids, memories, strict=True))

    def recall(self, question: str, count: int = 1) -> list[Memory]:
        _, ids = self.index.search(embed([question]), count)
        return [self.memories[found] for found in ids[0].tolist() if found >= 0]

    def forget(self, person: str) -> int:
        ids = [key for key, memory in self.memories.items() if memory.metadata["person"] == person]
        for key in ids:
            del self.memories[key]
        return self.index.remove(ids)


people = ("the nurse", "the baker", "the pilot", "the teacher", "the plumber", "the judge", "the farmer", "the tailor")
deeds = ("lost", "bought", "repaired", "sold", "borrowed")
things = ("a bicycle", "a violin", "a laptop", "a tent", "a camera", "a kettle", "a ladder", "a watch")
cities = ("Lisbon", "Osaka", "Nairobi", "Lima", "Oslo")
memories = [
    Memory(f"In {city}, {person} {deed} {thing}.", {"person": person, "city": city})
    for person, deed, thing, city in itertools.product(people, deeds, things, cities)
]
embeddings = torch.cat(
    [embed([memory.text for memory in memories[at : at + 200]]) for at in range(0, len(memories), 200)]
)
store = MemoryStore()
store.remember(memories, embeddings)

questions = [f"Did {person} fix {thing} while in Japan?" for person, thing in itertools.product(people, things)]
exact = (embed(questions) @ embeddings.T).argmax(1).tolist()
agreeing = sum(store.recall(question) == [memories[best]] for question, best in zip(questions, exact, strict=True))

print(f"{questions[0]} -> {store.recall(questions[0])[0]}")
print(f"{len(memories):,} embeddings take {store.index.nbytes:,} bytes in place of {embeddings.nbytes:,}.")
print(f"Of that, {4 * store.index.dim**2:,} is the rotation, which does not grow.")
print(f"The best match is exact search's for {agreeing} of {len(questions)} questions.")
print(f"Forgot {store.forget('the nurse')} memories; {len(store.index):,} are left.")
