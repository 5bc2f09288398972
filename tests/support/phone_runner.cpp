// Runs programs on the stock runtime as Android and iOS builds configure it: with XNNPACK's weights cache on.
//
// usage: phone_runner file|mapping|buffer PROGRAM...
//
// All the programs are loaded first, so they share the cache. Each is then run and unloaded in turn, so the later ones
// outlive the packings of the earlier. One that is named several times in a row is loaded once, and run each time.

#include <fstream>
#include <iterator>
#include <list>
#include <string>

#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/backend/options.h>
#include <executorch/runtime/platform/runtime.h>

#include "tensor_pipe.h"

int main(int count, char **arguments) {
  runtime_init();
  BackendOptions<1> options;
  options.set_option("weight_cache_enabled", true);
  require(set_option("XnnpackBackend", options.view()) == Error::Ok, "turn the weights cache on");

  const std::string source = arguments[1];
  std::list<std::vector<char>> buffers;
  std::list<Module> modules;
  auto is_repeat = [&](int index) { return index < count && std::string(arguments[index]) == arguments[index - 1]; };
  for (int index = 2; index < count; index++) {
    if (is_repeat(index)) continue;
    if (source == "buffer") {
      std::ifstream file(arguments[index], std::ios::binary);
      auto &bytes = buffers.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
      modules.emplace_back(std::make_unique<BufferDataLoader>(bytes.data(), bytes.size()));
    } else {
      modules.emplace_back(arguments[index], source == "file" ? Module::LoadMode::File : Module::LoadMode::Mmap);
    }
    require(modules.back().load_forward() == Error::Ok, "load");
  }
  for (int index = 2; index < count; index++) {
    run(modules.front(), "forward");
    if (!is_repeat(index + 1)) modules.pop_front();
  }
}
