"""No event loop: prefill a prompt ahead of time, stream a reply, and stop it early."""

from llamakv import BlockingEngine

SYSTEM = {"role": "system", "content": "You are a storyteller."}

with BlockingEngine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    engine.prefill([SYSTEM]).result()
    with engine.chat([SYSTEM, {"role": "user", "content": "Tell a long story."}]) as reply:
        for text in reply:
            print(text, end="", flush=True)
            if "." in text:
                break  # Leaving the block cancels the reply.
    usage = reply.result().usage
    print(f"\n[{usage.cached_tokens} of {usage.prompt_tokens} tokens cached]")
