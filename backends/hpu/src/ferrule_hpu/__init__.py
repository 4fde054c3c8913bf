"""Ferrule on Intel Gaudi, where every shape is a recipe that has to be compiled."""
