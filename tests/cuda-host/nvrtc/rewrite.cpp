#include "rewrite.h"

#include <cctype>
#include <vector>

namespace cuda_host {
namespace {

// A word, a literal, a directive or one other character, and the space before it.
struct Token {
    std::string space, text;
};
using Tokens = std::vector<Token>;

bool is_word(char c) { return isalnum(static_cast<unsigned char>(c)) || c == '_'; }

size_t token_end(std::string_view source, size_t at) {
    const char first = source[at++];
    if (first == '"' || first == '\'') {
        while (at < source.size() && source[at] != first) at += source[at] == '\\' ? 2 : 1;
        return at + 1;
    }
    const bool number = isdigit(static_cast<unsigned char>(first));
    while (is_word(first) && at < source.size() && (is_word(source[at]) || (number && source[at] == '\'')))
        at++;
    return at;
}

// Line markers and pragmas count as space. The last token is empty.
Tokens split(std::string_view source) {
    Tokens tokens(1);
    for (size_t at = 0; at < source.size();) {
        const bool directive = source[at] == '#', space = isspace(static_cast<unsigned char>(source[at]));
        const size_t end = directive ? source.find('\n', at) : space ? at + 1 : token_end(source, at);
        (directive || space ? tokens.back().space : tokens.back().text) += source.substr(at, end - at);
        if (!directive && !space) tokens.emplace_back();
        at = end;
    }
    return tokens;
}

// The token that closes the bracket at `open`, or the last one.
size_t closing(const Tokens& tokens, size_t open) {
    const std::string& left = tokens[open].text;
    const char* right = left == "(" ? ")" : left == "[" ? "]" : "}";
    size_t at = open;
    for (int depth = 0; at + 1 < tokens.size(); at++)
        if ((depth += (tokens[at].text == left) - (tokens[at].text == right)) == 0) break;
    return at;
}

// Removes the tokens from `first` to `last`, and returns their text.
std::string cut(Tokens& tokens, size_t first, size_t last) {
    std::string text;
    for (size_t at = first; at <= last; at++) {
        text += (tokens[at].space.empty() ? "" : " ") + tokens[at].text;
        tokens[at].text.clear();
    }
    return text;
}

void rewrite_kernel(Tokens& tokens, size_t at) {
    tokens[at].text = "__attribute__((visibility(\"default\")))";
    std::string bounds = "()";
    for (at++; at + 2 < tokens.size() && tokens[at].text != "("; at++) {
        if (tokens[at].text != "__launch_bounds__") continue;
        tokens[at].text.clear();
        bounds = cut(tokens, at + 1, closing(tokens, at + 1));
    }
    const std::string name = tokens[at - 1].text;
    const size_t body = closing(tokens, at) + 1;
    if (body >= tokens.size() || tokens[body].text != "{") return;
    // The addition goes into the space that follows, so that brackets still match.
    const size_t after = std::min(closing(tokens, body) + 1, tokens.size() - 1);
    tokens[after].space.insert(
        0, " extern \"C\" __attribute__((visibility(\"default\"))) const cuda_host::Kernel "
           "cuda_host_kernel_" +
               name + " = cuda_host::Signature<" + name + ">::describe(cuda_host::launch_bound" + bounds +
               ");");
}

// The variable stays, renamed, as a model of the type and alignment. Its name goes to the driver's memory.
std::string redirect_shared(Token& variable) {
    const std::string name = variable.text, model = variable.text = "cuda_host_model_" + name;
    return " static auto& " + name + " = *static_cast<decltype(" + model +
           ")*>(cuda_host::new_shared(sizeof " + model + ", __alignof__(" + model +
           "))); [[maybe_unused]] const bool cuda_host_declared_" + name + " = cuda_host::declare_shared(&" +
           name + ");";
}

void rewrite_shared(Tokens& tokens, size_t at) {
    const bool is_static = (at > 0 && tokens[at - 1].text == "static") || tokens[at + 1].text == "static";
    tokens[at].text = is_static ? "" : "static";
    size_t name = at;
    std::string addition;
    for (int angles = 0; ++at + 1 < tokens.size();) {
        const std::string& text = tokens[at].text;
        angles += (text == "<") - (text == ">");
        if (text == "(" || text == "[" || text == "{") {
            at = closing(tokens, at);
        } else if (is_word(text[0]) && tokens[at + 1].text != "(") {
            name = at;
        } else if (text == ";" || (text == "," && angles == 0)) {
            addition += redirect_shared(tokens[name]);
            if (text == ";") return void(tokens[at + 1].space.insert(0, addition));
        }
    }
}

} // namespace

std::string rewrite(std::string_view source) {
    Tokens tokens = split(source);
    for (size_t at = 0; at + 1 < tokens.size(); at++) {
        if (tokens[at].text == "__global__") rewrite_kernel(tokens, at);
        if (tokens[at].text == "__shared__") rewrite_shared(tokens, at);
    }
    std::string text;
    for (const Token& token : tokens) text += token.space + token.text;
    return text;
}

} // namespace cuda_host
