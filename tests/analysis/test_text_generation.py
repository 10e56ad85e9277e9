import itertools
from types import SimpleNamespace

import torch

from workbench.analysis import text_generation


def test_text_is_streamed_and_token_rate_excludes_prefill_and_callback_time(monkeypatch):
    clock, streamed_texts = [0.0], []

    def fake_generate(model, prompt, max_new_tokens, streamer=None, **_):
        clock[0] += 100
        if streamer:
            streamer.put(prompt)
            for token in range(max_new_tokens):
                clock[0] += 0.25 if token else 50
                streamer.put(torch.tensor([token]))
            streamer.end()

    def record_text(partial_result):
        streamed_texts.append(partial_result.text)
        clock[0] += 9

    monkeypatch.setattr(text_generation, "generate", fake_generate)
    monkeypatch.setattr(text_generation, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    tokenizer = SimpleNamespace(pad_token_id=0, decode=lambda ids, **_: "".join(map(str, ids)))
    result = text_generation.generate_text(
        None, tokenizer, torch.tensor([[7, 8]]), 3, "float", record_text
    )
    assert result == text_generation.GeneratedText("78012", 3, 4.0)
    assert [text for text, _ in itertools.groupby(streamed_texts)] == ["78", "780", "7801", "78012"]
