import llama_cpp

from distill.llamacpp.bindings import amx


class StockLlama(llama_cpp.Llama):
    """The class that we are held to. As it comes, a miscompiled AMX build would end the tests."""

    def __setattr__(self, name, value):
        if name == "model_params":
            amx.avoid_if_unsafe(value)
        super().__setattr__(name, value)
