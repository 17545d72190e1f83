#include "runtime/declaration.h"

#include <algorithm>
#include <cctype>
#include <iterator>
#include <sstream>

namespace fd {

std::vector<std::string> SplitList(std::string text) {
  std::replace_if(text.begin(), text.end(), [](char c) { return c == '[' || c == ']' || c == ','; }, ' ');
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

std::deque<Declaration>& Declarations() {
  static std::deque<Declaration> declarations;
  return declarations;
}

bool Declaration::IsAliased(const Param& param) const {
  // A static graph drops an op without outputs. So an op that writes no tensor aliases its first input.
  const bool writes = std::any_of(params.begin(), params.end(), [](const Param& any) { return any.written; });
  return param.written || (!writes && results.empty() && &param == &params.front());
}

void Declaration::CheckLimits() const {
  const auto require = [&](size_t count, size_t limit, const std::string& what) {
    if (count <= limit) return;
    throw std::length_error(EntryName() + " declares more than " + std::to_string(limit) + " " + what);
  };
  require(params.size(), kMaxParams, "arguments");
  require(symbols.size(), kMaxSymbols, "sizes");
  for (const std::vector<Param>* list : {&params, &results}) {
    for (const Param& param : *list) {
      const bool is_cube = param.kind == Kind::kCube || param.kind == Kind::kTypedCube;
      const size_t rank = param.kind == Kind::kRows ? 2 : is_cube ? 3 : kMaxRank;
      require(param.axes.size(), rank, "axes for " + param.name);
    }
  }
}

size_t Declaration::PositionOf(const std::string& param_name) const {
  for (size_t i = 0; i < params.size(); ++i) {
    if (params[i].name == param_name) return i;
  }
  throw std::logic_error(EntryName() + " has no argument " + param_name);
}

Param& Declaration::Put(std::vector<Param>& list, const Param& param) {
  for (Param& known : list) {
    if (known.name == param.name) return known = param;
  }
  return list.emplace_back(param);
}

Param& Declaration::MoveAfter(Param param, const char* param_name) {
  Drop(param.name.c_str());
  return *params.insert(params.begin() + PositionOf(param_name) + 1, param);
}

std::vector<size_t> Declaration::PositionsOf(const char* names) {
  std::vector<size_t> positions;
  for (const std::string& word : SplitList(names)) positions.push_back(PositionOf(word));
  return positions;
}

void Declaration::Keep(const char* names) {
  std::vector<Param> kept;
  for (const size_t position : PositionsOf(names)) kept.push_back(params[position]);
  params = kept;
}

void Declaration::Drop(const char* names) {
  for (const std::string& word : SplitList(names)) params.erase(params.begin() + PositionOf(word));
}

int Declaration::Symbol(const std::string& symbol) {
  const auto known = std::find(symbols.begin(), symbols.end(), symbol);
  if (known != symbols.end()) return known - symbols.begin();
  symbols.push_back(symbol);
  return symbols.size() - 1;
}

Param Declaration::Describe(Param param, const char* param_name, const char* shape, const char* meaning) {
  param.name = param_name;
  param.shape = shape;
  param.meaning = meaning;
  param.keyword_only = !params.empty() && params.back().keyword_only;
  for (std::string word : SplitList(shape)) {
    Axis axis;
    axis.at_least = word.rfind(">=", 0) == 0;
    if (axis.at_least) word.erase(0, 2);
    axis.omissible = word.back() == '?';
    if (axis.omissible) word.pop_back();
    const size_t plus = word.find('+');
    if (std::isdigit(word[0])) {
      axis.offset = std::stoll(word);
    } else {
      axis.symbol = Symbol(word.substr(0, plus));
      if (plus != std::string::npos) axis.offset = std::stoll(word.substr(plus));
    }
    param.axes.push_back(axis);
  }
  return param;
}

}  // namespace fd
