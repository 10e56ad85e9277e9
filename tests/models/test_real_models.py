"""Unmodified hub models under `auto`, evaluated on data that calibration did not use."""

import io
import subprocess

import pytest
import torch
import transformers
from scipy import signal
from scipy.io import wavfile

import workbench as wb
from tests.models.mobilenet import MobileNetV3
from tests.support import (
    create_extended_param,
    load_calibration_photos,
    load_evaluation_photos,
    load_passages,
)

pytestmark = pytest.mark.hub

# Rounding differs with the target, so each is tested on any machine.
parametrize_all_targets = pytest.mark.parametrize(
    "target", ["avx2", create_extended_param("avx512-vnni")]
)
# The slower models run for one target only.
parametrize_avx2_target = pytest.mark.parametrize("target", [create_extended_param("avx2")])


def quantize_auto(model, target, calibration):
    return wb.quantize(model, wb.QConfig.preset("auto", target=target), calibration=calibration)


def compute_int8_mac_fraction(model, q, batch):
    """Return the fraction of the weighted layers' MACs that run in int8, counted on `model`."""
    mac_counts = {}

    def create_hook(name):
        def count_macs(layer, _, output):
            out_channels = output.shape[-1 if layer.weight.dim() == 2 else 1]
            macs_per_output = layer.weight.numel() // out_channels
            mac_counts[name] = mac_counts.get(name, 0) + output.numel() * macs_per_output

        return count_macs

    layers = [
        layer for layer in wb.summary(q).layers if "Linear" in layer.type or "Conv" in layer.type
    ]
    layers = [layer for layer in layers if "output head" not in layer.note]
    handles = [
        model.get_submodule(layer.name).register_forward_hook(create_hook(layer.name))
        for layer in layers
    ]
    with torch.no_grad():
        model(**batch) if isinstance(batch, dict) else model(batch)
    for handle in handles:
        handle.remove()
    int8_mac_count = sum(mac_counts[layer.name] for layer in layers if layer.engine)
    return int8_mac_count / sum(mac_counts.values())


def check_accuracy(model, q, held_out, min_sqnr_db=20, min_int8_fraction=0.9):
    result = wb.compare(model, q, held_out)
    int8_fraction = compute_int8_mac_fraction(model, q, held_out[0])
    print(f"{result.sqnr_db:.1f} dB, {int8_fraction:.1%} of MACs in int8. {result.headline()}")
    assert result.sqnr_db >= min_sqnr_db
    assert int8_fraction >= min_int8_fraction
    fused = wb.fuse(q)
    assert wb.compare(model, fused, held_out).sqnr_db > result.sqnr_db - 1
    assert not fused.report().fallbacks
    return result


def load_text_batches(model, start, passage_count):
    return wb.sample_batches(model, load_passages(start, passage_count))


@parametrize_all_targets
def test_minilm_meets_sqnr_and_size_limits(target):
    model = wb.load_model("sentence-transformers/all-MiniLM-L6-v2")
    q = quantize_auto(model, target, load_text_batches(model, 0, 16))
    result = check_accuracy(model, q, wb.sample_batches(model), min_sqnr_db=24, min_int8_fraction=1)
    assert result.int8_bytes <= 0.3 * result.float_bytes


@parametrize_avx2_target
def test_t5_meets_min_sqnr_and_translates(target):
    model = wb.load_model("google-t5/t5-small")
    calibration, held_out = load_text_batches(model, 0, 12), wb.sample_batches(model)[:4]
    base_model = transformers.T5Model.from_pretrained("google-t5/t5-small")
    check_accuracy(base_model, quantize_auto(base_model, target, calibration), held_out)
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    prompt = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    ids = quantize_auto(model, target, calibration).generate(**prompt, max_new_tokens=12)
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == "Das Haus ist wunderbar."


@parametrize_avx2_target
def test_gpt2_meets_kl_limit_and_generates(target):
    model = wb.load_model("openai-community/gpt2")
    q = quantize_auto(model, target, load_text_batches(model, 0, 16))
    held_out = load_text_batches(model, 40, 8)
    assert check_accuracy(model, q, held_out + wb.sample_batches(model)[:4]).kl < 0.01
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    ids = q.generate(**tokenizer("1, 2, 3, 4, 5,", return_tensors="pt"), max_new_tokens=4)
    assert tokenizer.decode(ids[0]).endswith("5, 6, 7,")


def synthesize_speech(espeak, text):
    sample_rate, wave = wavfile.read(
        io.BytesIO(subprocess.check_output([espeak, "-s140", "--stdout", text]))
    )
    return signal.resample_poly(wave / 32768, 16000, sample_rate)


@parametrize_avx2_target
@pytest.mark.filterwarnings("ignore::scipy.io.wavfile.WavFileWarning")
def test_whisper_meets_min_sqnr_and_transcribes(target, find_program):
    name, espeak = "openai/whisper-tiny", find_program("espeak-ng")
    model, processor = wb.load_model(name), transformers.WhisperProcessor.from_pretrained(name)

    def create_speech_batch(text):
        features = processor(
            synthesize_speech(espeak, text), sampling_rate=16000, return_tensors="pt"
        )
        ids = processor.tokenizer(text, return_tensors="pt").input_ids
        return {"input_features": features.input_features, "decoder_input_ids": ids}

    batches = [create_speech_batch(text) for text in load_passages(0, 6, 30)]
    q = quantize_auto(model.model, target, batches)
    held_out = [create_speech_batch(text) for text in load_passages(40, 3, 30)]
    check_accuracy(model.model, q, held_out)
    features = create_speech_batch("Good morning, how are you today?")["input_features"]
    ids = quantize_auto(model, target, batches).generate(features, language="en", max_new_tokens=16)
    assert "how are you today" in processor.decode(ids[0]).lower()


@parametrize_all_targets
@pytest.mark.parametrize(
    "name", [create_extended_param("google/vit-base-patch16-224"), "microsoft/resnet-50"]
)
def test_image_classifier_meets_min_sqnr_and_reloads(name, target, tmp_path):
    model, held_out = wb.load_model(name), load_evaluation_photos()
    check_accuracy(model, q := quantize_auto(model, target, load_calibration_photos()), held_out)
    wb.save(q, tmp_path)
    assert wb.load(tmp_path)(held_out[0]).logits.equal(q(held_out[0]).logits)


@parametrize_all_targets
@pytest.mark.extended
def test_mobilenet_keeps_its_sensitive_layers_in_float(target):
    model = MobileNetV3().eval()
    calibration, held_out = load_calibration_photos(), load_evaluation_photos()
    assert model(held_out[0]).argmax() in range(281, 286)  # ImageNet's cat classes
    static_model = wb.quantize(model, "static", calibration=calibration)
    assert wb.compare(model, static_model, held_out).sqnr_db < 20
    q = quantize_auto(model, target, calibration)
    check_accuracy(model, q, held_out, min_int8_fraction=0.5)
    assert all("falls below" in reason for reason in wb.summary(q).in_float.values())


# Weights that are bounded for AVX2 cost 3 dB, which more float layers must make up for.
@pytest.mark.parametrize(("target", "min_int8_fraction"), [("avx2", 0.3), ("avx512-vnni", 0.6)])
@pytest.mark.extended
def test_minilm_has_no_accuracy_findings_and_tunes_to_30_db(target, min_int8_fraction):
    model = wb.load_model("sentence-transformers/all-MiniLM-L6-v2")
    calibration, new_text = load_text_batches(model, 0, 32), load_text_batches(model, 50, 16)
    findings = wb.diagnose(model, quantize_auto(model, target, calibration), new_text).findings
    assert [finding for finding in findings if not finding.time_share] == []
    qconfig = wb.QConfig.preset("auto", target=target)
    tuned = wb.tune(model, calibration, min_sqnr_db=30, qconfig=qconfig)
    print(tuned)
    assert wb.compare(model, wb.fuse(tuned.model), new_text).sqnr_db >= 30
    assert tuned.chosen.int8_share > min_int8_fraction
    assert "embeddings.word_embeddings" not in tuned.chosen.float_layers  # half of the size
