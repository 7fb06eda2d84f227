"""Views of FX graphs and of eager calls, as patterns see them."""
