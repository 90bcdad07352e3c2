"""llama.cpp's chat templates, each with a vocabulary of bytes and of the tags that it writes."""

import functools
import re

import numpy as np

from benchmarks.sdist import llama_cpp_source
from llamakv.cache.tree import common_length
from llamakv.core.feed import Feed
from llamakv.core.options import check_options, combine
from llamakv.core.reply_format import TAG
from llamakv.core.vocabulary import SpecialToken
from llamakv.output.compiler import Compiler
from llamakv.output.processor import OutputProcessor
from llamakv.prompt.builder import PromptBuilder
from llamakv.prompt.messages import normalize

FOLDER = llama_cpp_source() / "models" / "templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
ENDS = re.findall(
    r"\S+",
    """</s> <|im_end|> <|eot_id|> <|eom_id|> <|return|> <|call|> <|calls|> <end_of_turn> <turn|>
    <|tool_response> <|END_OF_TURN_TOKEN|> <seed:eos> <|ifm|im_end|> <|end_of_msg|> [e~[ <sep>
    <end_of_sentence> <SPECIAL_12> <|end_of_text|> <|role_end|> <|eot|> </assistant>
    <|content_model_end_sampling|> <|assistant_end|>
    """
    "<\uff5cend\u2581of\u2581sentence\uff5c> <\uff5chy_eos:opensource\uff5c>",
)


class TagVocabulary:
    bos, adds_bos, suppressed, longest_piece = None, False, frozenset(), 64
    space_at_start = space_after_special = False

    def __init__(self, tags):
        names = list(dict.fromkeys([*ENDS, *tags]))
        self.pieces = [bytes([n]) for n in range(256)] + [name.encode() for name in names]
        self.specials = {name: SpecialToken(n, control=True) for n, name in enumerate(names, 256)}
        self.size, self.eos, self.piece = len(self.pieces), 256, self.pieces.__getitem__
        self.control = frozenset(range(256, self.size))
        self.end_of_generation = frozenset(range(256, 256 + len(ENDS)))

    def encode(self, text, *, leading_space):
        return list(text.encode())


class Model:
    """With `tags`, a tag is one control token. Without, it is so many bytes.

    They may also be listed.
    """

    def __init__(self, name, tags, reply_format=None, source=None):
        source = source or (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
        found = [tag for tag in TAG.findall(source) if not re.search(r"""=|['+~\\]""", tag)]
        self.vocabulary = TagVocabulary(found if tags is True else tags or ())
        self.builder = PromptBuilder(
            self.vocabulary, source, 1 << 20, "", reply_format=reply_format
        )
        self.form = self.builder.reply_format
        self.compiler = Compiler(self.vocabulary, self.form, lambda text: list(text.encode()))

    def render(self, messages, ending="reply", **options):
        settings = combine(check_options(options))
        tokens = self.builder.unchecked(normalize(messages, None), settings, ending).tokens
        return self.builder.tokenizer.decode(tokens, skip_special_tokens=False)

    def reply_of(self, message, **options):
        """What the template writes for an assistant's message, from where the prompt ends."""
        asked = [{"role": "user", "content": "Go."}]
        prompt, whole = (
            self.render(*arguments, **options).rpartition("Go.")[2]
            for arguments in ((asked,), ([*asked, message], "closed"))
        )
        same = common_length(list(prompt), list(whole))
        if same < len(prompt.rstrip()) and "<" in prompt[:same].rpartition(">")[2]:
            same = prompt.rindex("<", 0, same)
        reply, opened = whole[same:], self.form.reasoning and self.form.reasoning[0].strip()
        if (
            opened
            and prompt.rstrip().endswith(opened)
            and self.form.reasoning[1].strip() not in reply
        ):
            reply = self.form.reasoning[1] + reply  # History has dropped the block.
        # Command R+ asks with an extra turn, which also follows a call.
        reply = reply.removeprefix("<|CHATBOT_TOKEN|>").partition("<|START_OF_TURN_TOKEN|>")[0]
        return re.split("|".join(map(re.escape, ENDS)), reply)[0]

    def generate(self, prefer, messages="Go.", *, constrained=True, room=3000, **options):
        """The feed of a reply whose logits `prefer` makes from the bytes so far, and its end."""
        settings = combine({"temperature": 0}, check_options(options))
        prompt = self.builder.chat(messages, settings)
        feed, tokens, outcome = Feed(), [], None
        generation = OutputProcessor(
            settings,
            self.vocabulary,
            feed,
            room=room,
            strip=True,
            started=bool(prompt.continued),
            form=self.form,
            markers=self.compiler.markers,
            section=prompt.section,
            grammars=self.compiler.grammars(self.form, settings) if constrained else None,
        )

        def logits_after(more):
            return prefer(b"".join(map(self.vocabulary.piece, [*tokens, *more])))

        while outcome is None:
            if (lookahead := generation.lookahead) is None:
                outcome = generation.step(logits_after([]), tokens)
            elif (branch := next(lookahead.wanted(), None)) is None:
                outcome = generation.resume(tokens)
            else:
                for n, node in enumerate(branch.nodes[:-1]):
                    if not node.is_read:
                        lookahead.read(node, logits_after(branch.tokens[:n]))
        generation.flush(outcome)
        return feed, outcome

    def say(self, text, **options):
        return self.force(text, **options)[0]

    def force(self, text, messages="Go.", *, cut=False, **options):
        """The feed of a model that writes this text wherever it may, and what it has written."""
        pieces, wanted = self.vocabulary.pieces, text.encode() + b"</s>"
        tags = list(enumerate(pieces))[256:]

        def prefer(said):
            logits, rest = np.zeros(len(pieces), np.float32), wanted[len(said) :] or b"</s>"
            logits[rest[0]] = 1
            for token, piece in tags:
                if rest.startswith(piece):
                    logits[token] = len(piece)
            return logits

        if cut:
            split = re.compile(b"|".join(re.escape(piece) for _, piece in tags) + b"|.", re.DOTALL)
            options["room"] = len(split.findall(text.encode()))
        feed = self.generate(prefer, messages, **options)[0]
        ids = [token for event in feed.events for token in getattr(event, "token_ids", ())]
        written = b"".join(pieces[t] for t in ids if t not in self.vocabulary.end_of_generation)
        return feed, written.decode(errors="replace")


model = functools.cache(Model)
