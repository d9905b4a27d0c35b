//! The names of tokens that llama.cpp takes for special, whatever the file says.

/// llama.cpp stops generating at a token with one of these names.
pub(super) const ENDS_BY_NAME: [&str; 8] = [
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<eos>",
];

/// Other end tokens, some of which depend on its version or on the other tokens, and the delimiters of channels.
const OTHERS: &str = "</s> [EOS] <EOT> _<EOT> [EOT] <|eot|> <|return|> <|call|> <|calls|> <|flush|> \
    <turn|> <|tool_response> <end_of_utterance> <｜end▁of▁sentence｜> <|channel|> <|message|> <|start|> <|constrain|>";

/// The fill-in-the-middle (FIM) tokens.
const INFILL: &str = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|fim_pad|> <|fim_repo|> <|repo_name|> <|file_sep|> \
    <fim-prefix> <fim-suffix> <fim-middle> <fim-pad> <fim-repo> <fim_prefix> <fim_suffix> <fim_middle> <fim_pad> \
    <reponame> <PRE> <SUF> <MID> ▁<PRE> ▁<SUF> ▁<MID> <PAD> [PAD] <REPO> <|prefix|> <|suffix|> <|middle|> \
    <|code_prefix|> <|code_suffix|> <|code_middle|> <｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜>";

/// The names that llama.cpp matches whole in any text.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    ENDS_BY_NAME.into_iter().chain([OTHERS, INFILL].into_iter().flat_map(str::split_whitespace))
}
