"""The Python client.

Its logic is written once, as coroutines over an `io` object. `AsyncClient` gives them one that
awaits; `Client` gives them one that blocks, and so runs them with no event loop or thread.
"""
