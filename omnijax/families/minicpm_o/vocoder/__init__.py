"""Turns the talker's codes into sound, through the code encoder, the flow and HiFT. `model` joins the three."""
