from keras_ensemblekit.cli import main

main(prog_name="ensemblekit")
