"""A small fleet on one machine, for trying the product by hand and for the page's tests.

    with playground(folder) as fleet:
        product.run("gpus", "-A", env=fleet.env)

`make playground` runs `__main__.py`. docs/playground.md says what is in the fleet.
"""
