"""A voice agent that can be interrupted: Whisper listens, llamakv answers, and Piper speaks.

    pip install -r examples/voice-requirements.txt
    python examples/voice.py                 # a made-up caller, who interrupts
    python examples/voice.py a.wav b.wav     # your recordings: each interrupts the reply before it
    python examples/voice.py --microphone    # with headphones, or it will hear itself

Without a microphone, audio takes the time that it would take to hear, but makes no sound.
"""

import argparse
import asyncio
import contextlib
import queue
import time
import wave
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from piper import PiperVoice
from transformers import pipeline

from llamakv import Conversation, DropOldTurns, Engine

Audio = NDArray[np.float32]
RATE, FRAME = 16_000, 1_600
LOUD, PAUSE_FRAMES, WARM_EVERY_FRAMES = 0.02, 6, 8
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
CALLER = ["Tell me a few things about the planet Mars.", "Sorry, what is the capital of France?"]


def resampled(audio: Audio, rate: int) -> Audio:
    places = np.arange(0, len(audio), rate / RATE)
    return np.asarray(np.interp(places, np.arange(len(audio)), audio), np.float32)


def read_wav(path: Path) -> Audio:
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path} must be 16-bit PCM. Convert it: sox in.wav -b 16 out.wav")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        mono = samples.reshape(-1, file.getnchannels()).mean(1) / 32768
        return resampled(mono, file.getframerate())


class Agent:
    def __init__(self, chat: Conversation, *, aloud: bool) -> None:
        self.chat, self.aloud = chat, aloud
        self.speaking = asyncio.Event()
        self.answering: asyncio.Task[None] | None = None
        self._whisper: Any = pipeline("automatic-speech-recognition", "openai/whisper-tiny")
        files = (hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json"))
        self._piper: Any = PiperVoice.load(*files)

    def transcribe(self, audio: Audio) -> str:
        options = {"language": "en", "num_beams": 1, "max_new_tokens": 100}
        return str(self._whisper(audio[-30 * RATE :], generate_kwargs=options)["text"]).strip()

    def synthesize(self, text: str) -> Audio:
        parts = [
            resampled(c.audio_float_array, c.sample_rate) for c in self._piper.synthesize(text)
        ]
        return np.concatenate([*parts, np.zeros(FRAME, np.float32)])

    async def listen(self, frames: AsyncIterator[Audio]) -> None:
        """Speech interrupts the reply and warms the next turn. A pause ends the user's turn."""
        heard: list[Audio] = []
        quiet, warming = 0, None
        async for frame in frames:
            quiet = 0 if np.sqrt(np.mean(frame**2)) > LOUD else quiet + 1
            if quiet and not heard:
                continue
            if not heard and self.answering is not None:
                self.answering.cancel()
            heard.append(frame)
            if quiet == PAUSE_FRAMES:
                self.answering = asyncio.create_task(self.answer(np.concatenate(heard)))
                heard = []
            elif not (quiet or len(heard) % WARM_EVERY_FRAMES) and (not warming or warming.done()):
                warming = asyncio.create_task(self.warm(np.concatenate(heard)))
        if self.answering is not None:
            await self.answering

    async def warm(self, audio: Audio) -> None:
        self.chat.warm(await asyncio.to_thread(self.transcribe, audio))

    async def answer(self, audio: Audio) -> None:
        started = time.perf_counter()
        if not (text := await asyncio.to_thread(self.transcribe, audio)):
            return
        print(f"User: {text}")
        reply, heard = self.chat.send(text), 0
        times = {"transcript": time.perf_counter()}
        try:
            async for sentence in reply.sentences(first_clause=True):
                times.setdefault("first sentence", time.perf_counter())
                sound = await asyncio.to_thread(self.synthesize, sentence.text)
                times.setdefault("first sound", time.perf_counter())
                self.speaking.set()
                async for share in self.play(sound):
                    heard = sentence.start + round(share * len(sentence.text))
        except asyncio.CancelledError:
            reply.truncate(heard)
            print(f"[interrupted after {heard} characters]")
            raise
        finally:
            print(f"Agent: {self.chat.messages[-1]['content']}")
            print(", ".join(f"{name} {1000 * (at - started):.0f} ms" for name, at in times.items()))
        result = await reply
        print(f"The model's first token took {1000 * (result.timings.first_token or 0):.0f} ms.")
        print(f"[{result.usage.cached_tokens} of {result.usage.prompt_tokens} tokens cached]")

    async def play(self, sound: Audio) -> AsyncIterator[float]:
        """Yields the share that has been heard."""
        with contextlib.ExitStack() as stack:
            if self.aloud:
                import sounddevice

                sounddevice.play(sound, RATE)
                stack.callback(sounddevice.stop)
            for end in range(FRAME, len(sound) + FRAME, FRAME):
                await asyncio.sleep(FRAME / RATE)
                yield min(1, end / len(sound))


async def recordings(agent: Agent, clips: list[Audio]) -> AsyncIterator[Audio]:
    """Each clip starts a second into the reply to the one before."""
    for n, clip in enumerate(clips):
        if n:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(agent.speaking.wait(), 60)
            await asyncio.sleep(1)
        padded = np.concatenate([clip, np.zeros((PAUSE_FRAMES + 1) * FRAME, np.float32)])
        for at in range(0, len(padded), FRAME):
            await asyncio.sleep(FRAME / RATE)
            yield padded[at : at + FRAME]
        agent.speaking.clear()


async def microphone() -> AsyncIterator[Audio]:
    import sounddevice

    frames = queue.SimpleQueue[Audio]()
    with sounddevice.InputStream(
        RATE, FRAME, channels=1, callback=lambda data, *_: frames.put(data[:, 0].copy())
    ):
        while True:
            yield await asyncio.to_thread(frames.get)


async def main() -> None:
    parser = argparse.ArgumentParser(description="A voice agent that can be interrupted.")
    parser.add_argument("wav", nargs="*", type=Path, help="the user's turns")
    parser.add_argument("--microphone", action="store_true")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()

    async with Engine(arguments.model) as engine:
        chat = engine.conversation(
            system="You are a voice assistant. Answer in short, plain sentences.",
            thinking=False,
            temperature=0,
            max_tokens=60,
            max_context=4096,
            overflow=DropOldTurns(),
        )
        agent = Agent(chat, aloud=arguments.microphone)
        chat.warm()
        agent.transcribe(agent.synthesize("Warming up."))
        clips = [read_wav(path) for path in arguments.wav] or list(map(agent.synthesize, CALLER))
        await agent.listen(microphone() if arguments.microphone else recordings(agent, clips))


if __name__ == "__main__":
    asyncio.run(main())
