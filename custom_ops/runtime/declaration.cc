#include "runtime/declaration.h"

#include <algorithm>
#include <cctype>
#include <sstream>

namespace fd {

std::deque<Declaration>& Declarations() {
  static std::deque<Declaration> declarations;
  return declarations;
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
  std::string words = shape;
  std::replace_if(words.begin(), words.end(), [](char c) { return c == '[' || c == ']' || c == ','; }, ' ');
  std::istringstream stream(words);
  for (std::string word; stream >> word;) {
    Axis axis;
    axis.at_least = word.rfind(">=", 0) == 0;
    if (axis.at_least) word.erase(0, 2);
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
