#!/usr/bin/env python3
"""Records from the microphone or reads the mount `recording`, and transcribes it here."""

import array
import json
import re
import subprocess
import sys
import wave
from pathlib import Path

AUDIO_PATH = "audio.wav"
WHISPER_FORMAT_OPTIONS = [
    "-vn",
    "-ac",
    "1",
    "-ar",
    "16000",
    "-c:a",
    "pcm_s16le",
    "-y",
    AUDIO_PATH,
]
# Playlist formats are excluded, because they reference other files and URLs.
FORMATS = "aac,aiff,amr,asf,avi,caf,flac,matroska,mov,mp3,mpegts,ogg,wav"
# A peak of -50 dB, of 32768. Whisper hallucinates words on silence.
SILENCE_PEAK = 100
# Whisper's annotations of non-speech: [BLANK_AUDIO], (wind), *music*.
NON_SPEECH = re.compile(r"\[[^\]]*\]|\([^)]*\)|\*[^*]*\*|\u266a")
# Its usual hallucinations on noise.
HALLUCINATIONS = re.compile(r"(\W|you|thank|thanks|for watching|bye)*", re.IGNORECASE)
NO_SPEECH_MESSAGE = (
    "I heard nothing: the audio has no speech. Check the recording or the microphone."
)


def run_program(*command: str) -> str:
    """Runs `command`, and returns an error message if it fails or else ""."""
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    error = result.stderr.decode(errors="replace").strip()[-500:]
    return f"{command[0]} failed: {error}" if result.returncode else ""


def capture_audio(seconds: float, microphone: str) -> None:
    if seconds <= 0:
        sources = [["-format_whitelist", FORMATS, "-i", "recording"]]
    elif sys.platform == "darwin":
        sources = [["-f", "avfoundation", "-i", f":{microphone}", "-t", str(seconds)]]
    else:
        sources = [
            ["-f", api, "-i", microphone, "-t", str(seconds)]
            for api in ("pulse", "alsa")
        ]
    errors = []
    for source in sources:
        errors.append(
            run_program("ffmpeg", "-v", "error", *source, *WHISPER_FORMAT_OPTIONS)
        )
        if not errors[-1]:
            return
    operation = (
        f"record from {microphone!r}"
        if seconds > 0
        else "read the mount recording as audio"
    )
    sys.exit("\n".join([f"cannot {operation}", *errors]))


def is_silent() -> bool:
    with wave.open(AUDIO_PATH) as audio:
        while samples := array.array("h", audio.readframes(16000)):
            if max(samples) > SILENCE_PEAK:
                return False
    return True


def transcribe_audio(seconds: float, microphone: str, model: Path) -> str:
    if not model.is_file():
        sys.exit(
            f"cannot access the speech model {model}; give its absolute path with --set speech_model=,"
            " and under --safe also with --allow-read"
        )
    capture_audio(seconds, microphone)
    if is_silent():
        return ""
    arguments = (
        "-m",
        str(model),
        "-f",
        AUDIO_PATH,
        "-l",
        "auto",
        "-otxt",
        "-of",
        "transcript",
    )
    if error := run_program("whisper-cli", *arguments):
        sys.exit(error)
    lines = NON_SPEECH.sub(
        "", Path("transcript.txt").read_text("utf-8", "replace")
    ).splitlines()
    text = "\n".join(filter(None, map(str.strip, lines)))
    return "" if HALLUCINATIONS.fullmatch(text) else text


state = json.load(sys.stdin.buffer)
transcript = state["transcript"]
if transcript is None:
    model = Path(state["speech_model"]).expanduser()
    transcript = transcribe_audio(state["record"], state["microphone"], model)
outputs = (
    {"heard": "speech"}
    if transcript.strip()
    else {"heard": "nothing", "result": NO_SPEECH_MESSAGE}
)
print(json.dumps({"transcript": transcript, **outputs}))
